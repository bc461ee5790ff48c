"""`servecheck cache record`, on tiny random models."""

import numpy as np
import pytest

from servecheck.reference.cache import read_trace
from tests.support import servecheck

pytestmark = pytest.mark.torch
SHAPE = {
    "vocab_size": 20,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def save_model(folder, kind, **settings):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=3, initializer_range=0.3, **SHAPE, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: at for at, word in enumerate("abcdefghijklmnopqrst")}, [])
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "settings", "layers"),
    [
        ("mixtral", {"num_local_experts": 12}, 3),
        ("granitemoe", {"num_local_experts": 12}, 3),
        ("qwen3_moe", {"num_experts": 12, "moe_intermediate_size": 8, "mlp_only_layers": [1]}, 2),
    ],
)
def test_the_trace_holds_the_models_own_routing(tmp_path, kind, settings, layers):
    import torch

    model = save_model(tmp_path / "model", kind, num_experts_per_tok=2, **settings)
    tokens = [7 * each % 20 for each in range(50)]
    (tmp_path / "text").write_text("".join(chr(ord("a") + token) for token in tokens))
    (tmp_path / "text").chmod(0o600)
    options = "--top-m", 5, "--context", 32, "--max-tokens", 45
    done = servecheck("cache", "record", "model", "text", "t.q4rt", *options, cwd=tmp_path, env=OFFLINE)
    assert "--top-k 2" in done.stdout, done.stderr
    trace = read_trace(tmp_path / "t.q4rt")
    assert (trace.tokens, trace.layers, trace.experts, trace.top_m, trace.top_k) == (45, layers, 12, 5, 2)
    assert (tmp_path / "t.q4rt").stat().st_mode & 0o777 == 0o600
    for first, end in (0, 32), (32, 45):
        with torch.no_grad():
            routed = model(torch.tensor([tokens[first:end]]), output_router_logits=True).router_logits
        for layer, logits in enumerate(routed):
            records, best = list(trace.layer(layer))[first:end], logits.topk(5)
            assert [list(record.ids) for record in records] == best.indices.tolist()
            assert np.allclose([record.logits for record in records], best.values, rtol=2e-3, atol=1e-4)


def test_probabilities_are_stored_as_logits(tmp_path):
    import torch

    experts = {"enable_moe_block": True, "num_experts": 12, "top_k_experts": 2, "moe_intermediate_size": 8}
    model = save_model(tmp_path / "model", "gemma4_text", head_dim=8, hidden_size_per_layer_input=0, **experts)
    (tmp_path / "text").write_text("abcdefghij")
    done = servecheck("cache", "record", "model", "text", "t.q4rt", cwd=tmp_path, env=OFFLINE)
    assert "--top-k 2" in done.stdout, done.stderr
    logits = []
    model.model.layers[0].router.proj.register_forward_hook(lambda _, __, output: logits.append(output))
    with torch.no_grad():
        model(torch.arange(10)[None])
    best = logits[0].sort(descending=True).values.numpy()
    stored = np.array([record.logits for record in read_trace(tmp_path / "t.q4rt").layer(0)])
    assert np.allclose(stored - stored[:, :1], best - best[:, :1], atol=0.01)


@pytest.mark.parametrize(("name", "message"), [("model", "not a mixture-of-experts"), ("./gone", "cannot load")])
def test_a_wrong_model_is_refused(tmp_path, name, message):
    save_model(tmp_path / "model", "llama")
    (tmp_path / "text").write_text("abc")
    done = servecheck("cache", "record", name, "text", "t.q4rt", cwd=tmp_path, env=OFFLINE)
    assert done.returncode == 2
    assert message in done.stderr
    assert not (tmp_path / "t.q4rt").exists()
