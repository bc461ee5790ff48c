"""Watches the routers of a transformers model while it runs, and keeps what each one scored and picked.

The picks cannot be computed from the logits, since many routers add a bias, pick within groups, or use a table.
"""

import re
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from servecheck.reference.errors import UsageError

_ROUTER_CLASS = re.compile(r"(Router|TopKGating|MoE\w*Gate)$")


class Routing(NamedTuple):
    """What the routers gave for a run of tokens. Dense layers have no router, and are left out."""

    scores: NDArray[np.float32]
    """Logits or probabilities, of shape [tokens, layers, experts]."""
    picks: NDArray[np.int64]
    """The ids of the picked experts, of shape [tokens, layers, top-k], in no particular order."""


class RouterWatcher:
    """Hooks into every router of a model. Each call of a router during a forward pass is one layer of the result."""

    def __init__(self, model: Any, name: str) -> None:
        self._model, self._name = model, name
        self._router_calls: list[tuple[Any, Any]] = []
        self._expert_calls: list[Any] = []
        for path, module in model.named_modules():
            if _ROUTER_CLASS.search(type(module).__name__):
                module.register_forward_hook(lambda router, _, output: self._router_calls.append((router, output)))
            elif path.endswith(".experts"):
                module.register_forward_pre_hook(lambda experts, _: self._expert_calls.append(experts))

    def run(self, tokens: list[int]) -> Routing:
        """Run the model on these tokens. Raises UsageError unless the picks of every routed layer are known."""
        self._router_calls.clear()
        self._expert_calls.clear()
        with torch.inference_mode():
            self._model(input_ids=torch.tensor([tokens], device=self._model.device), use_cache=False)
            layers = [self._read(router, output, len(tokens)) for router, output in self._router_calls]
        if not layers or len(layers) < len(self._expert_calls):
            raise self._refusal("transformers does not show the output of each of its routers")
        if len({(scores.shape, picks.shape) for scores, picks in layers}) > 1:
            raise self._refusal("its layers differ in their number of experts or picks, which a trace cannot hold")
        return Routing(np.stack([each for each, _ in layers], 1), np.stack([each for _, each in layers], 1))

    def notes(self, choices: int) -> list[str]:
        """Warnings about the model of the last run, whose routers choose among `choices` ids."""
        notes = []
        routers = len({router for router, _ in self._router_calls})
        if routers < len(self._router_calls):
            notes.append(
                f"it runs some of its {routers} routed layers more than once for a token. Each run is a layer of the "
                "trace, so a replay does not know that they share their experts"
            )
        stored = max((getattr(experts, "num_experts", choices) for experts in self._expert_calls), default=choices)
        if stored < choices:
            notes.append(
                f"the ids from {stored} up skip the experts and have no weights. A replay caches them like any expert, "
                "so it overstates the misses"
            )
        return notes

    def _read(self, router: Any, output: Any, tokens: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """One router's scores [tokens, experts] and picks [tokens, top-k]."""
        kind = type(router).__name__
        match kind, output:
            case ("Llama4Router", (_, scores)) | ("JetMoeTopKGating", (*_, scores)):
                picks = scores.topk(router.top_k).indices  # They compute just this, and return it in another form.
            case "DbrxRouter", scores:
                picks = scores.softmax(-1).topk(self._model.config.ffn_config.moe_top_k).indices  # As its caller does.
            case "ZayaRouter", (scores, weights, picks, _):
                # Its last choice skips the experts, and is returned as expert 0 with a weight of 0.
                picks = picks.masked_fill(weights == 0, scores.shape[-1] - 1)
            case _, (torch.Tensor() as scores, _, torch.Tensor(dtype=torch.int64 | torch.int32) as picks, *_):
                pass
            case _:
                raise self._refusal(f"its router, {kind}, does not return the ids that it picks")
        scores, picks = (each.reshape(-1, each.shape[-1]) for each in (scores, picks))
        if not len(scores) == len(picks) == tokens:
            raise self._refusal(f"its router, {kind}, does not route each token once")
        return scores.float().cpu().numpy(), picks.long().cpu().numpy()

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(f"cannot record the real picks of {self._name}: {cause}; capture them in a server instead")
