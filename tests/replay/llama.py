"""Real llama.cpp and Ollama, and a model for them with a tokenizer of its own and one layer of random weights."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from servecheck.conformance.process.server import ServerCommand
from servecheck.reference.server.tokenizer import WORDS
from tests.support import ROOT

PACKAGES = {"llama-server": "llama.cpp=9222=cpu*", "ollama": "ollama=0.24.0=cpu*"}
WIDTH, HEADS, CONTEXT = 64, 2, 4096
SPECIAL = ["<|start|>", "<|end|>"]
TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|start|>assistant\n"
OLLAMA_TEMPLATE = "{{ range .Messages }}<|start|>{{ .Role }}\n{{ .Content }}<|end|>{{ end }}<|start|>assistant\n"


def server_program():
    """The user's llama-server, or else conda-forge's."""
    return os.environ.get("LLAMA_SERVER") or shutil.which("llama-server") or pinned_program("llama-server")


def pinned_program(name):
    """The version in PACKAGES, which is installed from conda-forge into this virtual environment once."""
    prefix = Path(sys.prefix, "engines", name)
    if not (program := prefix / "bin" / name).exists():
        if not shutil.which("micromamba"):
            pytest.fail(f"put micromamba on PATH, so that {PACKAGES[name]} can be installed", pytrace=False)
        channel = "--override-channels", "--channel", "conda-forge"
        create = "micromamba", "create", "--yes", "--quiet", "--prefix", prefix
        subprocess.run([*create, *channel, PACKAGES[name]], check=True)
    return str(program)


@contextlib.contextmanager
def ollama_serving(model, home, context):
    """Gives the URL of an Ollama that serves this GGUF file as `tiny`, and keeps its own files under `home`."""
    program, settings = pinned_program("ollama"), {"HOME": str(home), "OLLAMA_NO_CLOUD": "1"}
    # Now and then a cancelled stream keeps its slot for ever, so with only one slot the run would end there.
    sizes = {"OLLAMA_CONTEXT_LENGTH": context, "OLLAMA_NUM_PARALLEL": 16}
    variables = [f"{name}={value}" for name, value in (settings | sizes).items()]
    command = shlex.join(["env", "-u", "OLLAMA_MODELS", *variables, "OLLAMA_HOST=127.0.0.1:{port}", program, "serve"])
    (home / "Modelfile").write_text(f'FROM {model}\nTEMPLATE """{OLLAMA_TEMPLATE}"""\nPARAMETER num_thread 1\n')
    with ServerCommand(command, 120).running(bytearray()) as url:
        environment = os.environ | settings | {"OLLAMA_HOST": url}
        subprocess.run([program, "create", "tiny"], cwd=home, env=environment, check=True, capture_output=True)
        yield url


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1000, special_tokens=SPECIAL, initial_alphabet=alphabet)
    # As in a real model's tokenizer, each word of the server suite's prompts becomes one token.
    tokenizer.train_from_iterator([(ROOT / "spec/gate/spec.md").read_text(), *[f" {' '.join(WORDS)}"] * 50], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return tokenizer


def write_model(path, tokenizer, weights=None):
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
    for name, values in (weights or _weights)(tokens).items():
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


def sensitive_weights(tokens):
    """For the server suite: the next word depends clearly on every token before it, and now and then the reply ends."""
    weights = _weights(tokens)
    weights["token_embd"][:, 1:] *= 5
    weights["output"][:, 1:] *= 6
    weights["output"][:, 0] *= 4
    weights["output"][tokens.index("<|end|>"), 0] = 15
    for name, matrix in weights.items():
        if matrix.shape == (WIDTH, WIDTH):
            matrix *= 16 if name.endswith(("attn_q", "attn_k")) else 8
            matrix[0] = matrix[:, 0] = 0  # the dimension that votes for whole words is neither read nor changed
    return weights
