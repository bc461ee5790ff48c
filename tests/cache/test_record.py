"""`servecheck cache record`, on tiny random models."""

import numpy as np
import pytest

from servecheck.reference.cache import read_trace
from tests.support import servecheck

pytestmark = pytest.mark.torch
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def save_model(*arguments, **settings):
    from tests.cache import tiny_models

    return tiny_models.save_model(*arguments, **settings)


@pytest.mark.parametrize(
    "kind", ["deepseek_v2", "deepseek_v3", "deepseek_v4", "gpt_oss", "llama4_text", "longcat_flash", "dbrx", "zaya"]
)
def test_the_trace_holds_the_experts_that_the_model_really_uses(tmp_path, kind):
    from tests.cache.tiny_models import try_family

    verdict, details = try_family(kind, tmp_path)
    assert verdict == "right", details


@pytest.mark.parametrize(("kind", "cause"), [("doge", "real picks"), ("switch_transformers", "encoder-decoder")])
def test_a_model_whose_picks_cannot_be_had_is_refused(tmp_path, kind, cause):
    from tests.cache.tiny_models import try_family

    verdict, details = try_family(kind, tmp_path)
    assert (verdict, cause in details) == ("refused", True)


@pytest.mark.parametrize(
    ("kind", "settings", "layers"),
    [("mixtral", {}, 5), ("granitemoe", {}, 5), ("qwen3_moe", {"mlp_only_layers": [1]}, 4)],
)
def test_the_trace_holds_the_models_own_routing(tmp_path, kind, settings, layers):
    import torch

    model = save_model(tmp_path / "model", kind, **settings)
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

    model = save_model(tmp_path / "model", "gemma4_text")
    (tmp_path / "text").write_text("abcdefghij")
    done = servecheck("cache", "record", "model", "text", "t.q4rt", cwd=tmp_path, env=OFFLINE)
    assert "--top-k 2" in done.stdout, done.stderr
    logits = []
    model.layers[0].router.proj.register_forward_hook(lambda _, __, output: logits.append(output))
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
