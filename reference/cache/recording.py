"""Recording a trace from a Hugging Face mixture-of-experts model."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.cache.trace import write_trace
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.progress import Advance, unheard
from servecheck.reference.text import printable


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
            self.top_k = getattr(self._config, "num_experts_per_tok", None)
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
        advance: Advance = unheard,
    ) -> tuple[int, ...]:
        """Write the trace, and return its tokens, layers, experts and candidates a record.

        The model reads the tokens in separate windows of `context`.
        """
        context = min(context, getattr(self._config, "max_position_embeddings", None) or context)
        windows = (self._router_logits(tokens[first : first + context]) for first in range(0, len(tokens), context))
        first = next(windows)
        _, layers, experts = first.shape

        def chunks() -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
            for logits in chain([first], windows):
                # Ranked before they are rounded to fp16, so that the picks are the model's own.
                ids = np.argsort(-logits, kind="stable")[..., :top_m]
                yield ids, np.take_along_axis(logits, ids, -1)
                advance(len(logits))

        try:
            return write_trace(output, experts, chunks()), layers, experts, min(top_m, experts)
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
