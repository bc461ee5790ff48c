"""Tiny random mixture-of-experts models, and an oracle for the experts that they really use.

`python -m tests.cache.tiny_models [MODEL_TYPE ...]` compares `cache record` with the oracle, by default on every
family that transformers has.
"""

import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import tokenizers
import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from servecheck.reference.cache import read_trace
from servecheck.reference.cache.importing.recording import Recorder
from servecheck.reference.cache.info import describe
from servecheck.reference.errors import InputError, UsageError

LETTERS = "abcdefghijklmnopqrst"
TOKENS = [7 * each % len(LETTERS) for each in range(1, 9)]
LAYERS, EXPERTS = 5, 12
SMALL = {
    r"(num_hidden_|num_|n_|encoder_|decoder_|num_decoder_)layers|depth": LAYERS,
    r"(num_|n_|moe_num_)(local_|routed_)?experts": EXPERTS,
    r"num_experts_per_tok(en)?|top_k_experts|experts_per_token|moe_(topk|top_k|k)": 2,
    r"n_group|num_expert_groups?": 3,
    r"topk_group|zero_expert_num|first_k_dense_replace": 2,
    r"\w*vocab_size\w*": 64,
    r"\w*hidden_size\w*|d_model|embed_dim": 32,
    r"\w*(intermediate_size\w*|intermediate_dim|ffn_dim|_rank|d_ff)": 16,
    r"\w*heads": 2,
    r"\w*head_dim|kv_channels": 16,
    r"qk_head_dim": 32,
    r"indexer_kv_heads|index_num_heads|n_shared_experts": 1,
}
"""Patterns for the names of a configuration's sizes, and their values in a tiny model. The last match counts."""
GEMMA = {"enable_moe_block": True, "per_layer_config": {"4": {"head_dim": 16}}}
SPECIAL = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"mlp_layer_types": ["sparse"] * LAYERS},
    "diffusion_gemma": GEMMA,
    "dots3_note": {"per_layer_config": {}, "head_dim": 32, "adapter_in_dim": 32, "adapter_out_dim": 32},
    "ernie4_5_vl_moe": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [3, 3, 2]}},
    "gemma4_text": GEMMA,
    "glm4v_moe": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "hy_v4_vl": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [3, 3, 2]}},
    "lfm2_moe": {"layer_types": ["full_attention"] * LAYERS},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 1},
    "nemotron_h": {"n_groups": 1},
    "qwen4_exp": {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "step3p7": {"sliding_window": 4},
    "zaya": {"num_experts_per_tok": 1},
}
"""What some families need besides, since their defaults do not fit tiny sizes or do not run."""


def _shrunk(config_class, special):
    """The arguments for a tiny configuration of this class."""
    defaults, settings = config_class(), {}
    for key, value in defaults.to_dict().items():
        sizes = [size for pattern, size in SMALL.items() if re.fullmatch(pattern, key)]
        inner = getattr(defaults, key, None) if key in config_class.sub_configs else None
        if isinstance(inner, transformers.PreTrainedConfig):
            settings[key] = _shrunk(type(inner), special) | {"model_type": inner.model_type}
        elif sizes and ((type(value) is int and value) or value is None):
            settings[key] = sizes[-1]
        elif key == "pad_token_id" and value:
            settings[key] = 0
    return settings | {key: value for key, value in special.items() if key in defaults.to_dict()}


def save_model(folder, kind, **settings):
    """Save a tiny model of this type, with a tokenizer that makes a token of each of LETTERS."""
    torch.manual_seed(0)
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class(**_shrunk(config_class, SPECIAL.get(kind, {}) | settings))
    with torch.device("meta"):
        size = transformers.AutoModel.from_config(config).num_parameters()
    assert size < 30e6, f"{size} parameters are not tiny"
    model = transformers.AutoModel.from_config(config, dtype=torch.float32, experts_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # DeepSeek-V4's table of the picks of each token
            tensor.copy_(torch.rand(len(tensor), EXPERTS).argsort()[:, : tensor.shape[1]])
        elif tensor.is_floating_point():  # Routers and their biases start as zeros, which would hide wrong picks.
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
    model.save_pretrained(folder)
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(LETTERS)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    return model


def experts_used(model, tokens):
    """For each routed layer and token, the experts whose weights its output depends on. No router is consulted."""
    layers = []

    def watch(experts, inputs, output):
        weights = [each for each in experts.parameters() if each.ndim > 1 and len(each) % EXPERTS == 0]
        rows = output.reshape(-1, len(tokens), output.shape[-1]).sum(0)  # Llama 4 has a block of rows for each expert.
        used = []
        for row in rows:
            (gradient,) = torch.autograd.grad(row, weights[0], torch.randn_like(row), retain_graph=True)
            used.append(set(gradient.reshape(EXPERTS, -1).any(1).nonzero().flatten().tolist()))
        layers.append(used)

    if model.config.model_type == "jetmoe":
        raise NotImplementedError("its experts return their rows sorted by expert, and not by token")
    hooks = [each.register_forward_hook(watch) for name, each in model.named_modules() if name.endswith(".experts")]
    model(input_ids=torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return layers


def stored_picks(trace):
    """The picks of each layer and token, without the ids that stand for skipping the experts."""
    layers = (trace.layer(layer) for layer in range(trace.layers))
    return [[{each for each in record.ids[: trace.top_k] if each < EXPERTS} for record in layer] for layer in layers]


def try_family(kind, folder):
    """Whether this model type is recorded right, and the details."""
    try:
        model = save_model(folder, kind)
    except Exception as error:  # noqa: BLE001
        return "unbuildable", repr(error)
    try:
        recording = Recorder(str(folder)).record(TOKENS, folder / "t.q4rt", 6, len(TOKENS), False)
    except (InputError, UsageError) as error:
        return "refused", str(error)
    trace = read_trace(folder / "t.q4rt")
    try:
        is_right = describe(trace, None)["valid"] and stored_picks(trace) == experts_used(model, TOKENS)
    except NotImplementedError as error:
        return "unchecked", str(error)
    return "right" if is_right else "wrong", str(recording.shape)


def families():
    """A model type for each folder of transformers' source that defines experts."""
    text_only = {"gemma4": "gemma4_text", "muse_spark": "muse_spark_text"}
    found = defaultdict(list)
    for kind in sorted(MODEL_MAPPING_NAMES):
        found[model_type_to_module_name(kind)].append(kind)
    for source in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        if re.search(r"class \w*(Experts|MoE)\(", source.read_text()):
            kind = min(found.get(source.parent.name, [source.parent.name]), key=len)
            yield text_only.get(kind, kind)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    verdicts = Counter()
    for family in sys.argv[1:] or families():
        with tempfile.TemporaryDirectory() as scratch:
            try:
                verdict, details = try_family(family, Path(scratch))
            except Exception as error:  # noqa: BLE001
                verdict, details = "wrong", repr(error)
        verdicts[verdict] += 1
        print(family, verdict, " ".join(details.split())[:330], flush=True)
    print(dict(verdicts))
    sys.exit(verdicts["wrong"] > 0)
