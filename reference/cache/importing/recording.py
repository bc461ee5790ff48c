"""Recording a trace from a Hugging Face mixture-of-experts model."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.cache.q4rt.trace import write_trace
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.progress import Advance, ignore_progress
from servecheck.reference.text import printable

_TOP_K_KEYS = "num_experts_per_tok", "top_k_experts", "experts_per_token", "moe_topk", "moe_k"
_SUM_TOLERANCE = 0.02
"""Probabilities in bfloat16 add up to 1 within half of this."""


def as_logits(scores: NDArray[np.float32], top_m: int) -> NDArray[np.float32]:
    """A router's scores [tokens, layers, experts] as logits. Under that name, some models give probabilities.

    Their logarithm is the logits less a number for each record, which no replay depends on.
    """
    within = ((scores >= 0) & (scores <= 1)).all((0, 2))
    probabilities = within & (abs(scores.sum(-1) - 1) <= _SUM_TOLERANCE).all(0)
    if not probabilities.any():
        return scores
    if (known := int(np.count_nonzero(scores[:, probabilities], axis=-1).min())) < min(top_m, scores.shape[2]):
        raise InputError(
            f"its router gives probabilities that are 0 outside the best {known}, which hides the runners-up; "
            f"record those alone with --top-m {known}, or use another version of transformers"
        )
    logits = scores.copy()
    with np.errstate(divide="ignore"):
        logits[:, probabilities] = np.log(scores[:, probabilities])
    return logits


class Recorder:
    """A loaded model. Code that comes with a model is never run."""

    def __init__(self, name: str, device: str = "cpu") -> None:
        try:
            import torch
        except ImportError:
            raise UsageError("recording needs PyTorch: install servecheck with its [record] extra") from None
        import transformers

        library: Any = transformers
        self.name, self._torch = name, torch
        try:
            self._config = library.AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()
            self.top_k = next(filter(None, (getattr(self._config, key, None) for key in _TOP_K_KEYS)), None)
            if not any("expert" in key for key in self._config.to_dict()):
                raise UsageError(f"{name}: not a mixture-of-experts model: its configuration names no experts")
            self._tokenizer = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            # Most processors emulate 16-bit arithmetic, many times slower.
            dtype = torch.float32 if device == "cpu" else "auto"
            self._model = library.AutoModel.from_pretrained(name, dtype=dtype, trust_remote_code=False)
            self._model.to(device).eval()
        except UsageError:
            raise
        except Exception as error:  # noqa: BLE001 (the hub, safetensors and torch share no class of error)
            reason = printable(str(error).strip().partition("\n")[0], 400)
            raise UsageError(f"cannot load the model {name} on {device}: {reason}") from None

    def tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer(text, verbose=False)["input_ids"])

    def record(
        self,
        tokens: Sequence[int],
        output: Path,
        top_m: int,
        context: int,
        private: bool,
        advance: Advance = ignore_progress,
    ) -> tuple[int, ...]:
        """Write the trace, and return its tokens, layers, experts and candidates a record.

        The model reads the tokens in separate windows of `context`.
        """
        context = min(context, getattr(self._config, "max_position_embeddings", None) or context)
        windows = (self._router_logits(tokens[first : first + context]) for first in range(0, len(tokens), context))
        first = next(windows)
        _, layers, experts = first.shape

        def chunks() -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
            for scores in chain([first], windows):
                # Ranked before they are rounded to fp16, so that the picks are the model's own.
                ids = np.argsort(-scores, kind="stable")[..., :top_m]
                yield ids, np.take_along_axis(as_logits(scores, top_m), ids, -1)
                advance(len(scores))

        try:
            written = write_trace(output, experts, chunks(), top_k=self.top_k, private=private)
            return written, layers, experts, min(top_m, experts)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None

    def _router_logits(self, window: Sequence[int]) -> NDArray[np.float32]:
        """Of shape [tokens, layers, experts]. Dense layers are left out."""
        torch = self._torch
        with torch.inference_mode():
            ids = torch.tensor([window], device=self._model.device)
            output = self._model(input_ids=ids, output_router_logits=True, use_cache=False)
        layers = [each for each in getattr(output, "router_logits", None) or () if isinstance(each, torch.Tensor)]
        if not layers:
            raise UsageError(f"{self.name}: transformers gives no router logits for this model")
        return np.stack([each.reshape(len(window), -1).float().cpu().numpy() for each in layers], axis=1)
