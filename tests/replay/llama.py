"""A real llama-server, and a model for it with a tokenizer of its own and one layer of random weights."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support import ROOT

PACKAGE = "llama.cpp=9222=cpu*"
WIDTH, HEADS, CONTEXT = 64, 2, 4096
SPECIAL = ["<|start|>", "<|end|>"]
TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|start|>assistant\n"


def server_program():
    """The user's, or else conda-forge's, which is installed into this virtual environment once."""
    if found := os.environ.get("LLAMA_SERVER") or shutil.which("llama-server"):
        return found
    prefix = Path(sys.prefix, "llama")
    if not (program := prefix / "bin/llama-server").exists():
        if not shutil.which("micromamba"):
            pytest.fail("put llama-server or micromamba on PATH, or name the server in LLAMA_SERVER", pytrace=False)
        channel = "--override-channels", "--channel", "conda-forge"
        subprocess.run(["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *channel, PACKAGE], check=True)
    return str(program)


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1000, special_tokens=SPECIAL, initial_alphabet=alphabet)
    tokenizer.train([str(ROOT / "spec/gate/spec.md")], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return tokenizer


def write_model(path, tokenizer):
    import gguf

    tokens = [tokenizer.id_to_token(number) for number in range(tokenizer.get_vocab_size())]
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"context_length": CONTEXT, "embedding_length": WIDTH, "feed_forward_length": WIDTH, "block_count": 1}
    for name, size in (sizes | {"attention.head_count": HEADS}).items():
        writer.add_uint32(f"llama.{name}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if each in SPECIAL else "NORMAL"] for each in tokens])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)
    for name, values in _weights(tokens).items():
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _weights(tokens):
    rng = np.random.default_rng(0)
    embedding, output = rng.normal(0, 0.1, (2, len(tokens), WIDTH))
    # One dimension is always high and votes for whole words, since llama-server fails on half a character.
    embedding[:, 0], output[:, 0] = 4, [3 if each[0] == "Ġ" and each[1:].isalpha() else -3 for each in tokens]
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    return {
        "token_embd": embedding,
        "output": output,
        **{name: np.ones(WIDTH) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")},
        **{f"blk.0.{name}": rng.normal(0, 0.02, (WIDTH, WIDTH)) for name in matrices},
    }
