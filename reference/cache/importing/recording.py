"""Records a trace from a Hugging Face mixture-of-experts model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.cache.q4rt.trace import write_trace
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.progress import Advance, ignore_progress
from servecheck.reference.text import printable

if TYPE_CHECKING:
    from servecheck.reference.cache.importing.routers import Routing

_SUM_TOLERANCE = 0.02
"""Probabilities in bfloat16 add up to 1 within half of this."""


def as_logits(scores: NDArray[np.float32], top_m: int) -> NDArray[np.float32]:
    """Convert routers' scores [tokens, layers, experts] to logits. Some routers give probabilities instead.

    Their logarithms differ from the logits by one constant in each record, which has no effect on a replay.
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


def ranked(logits: NDArray[np.float32], picks: NDArray[np.int64], top_m: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The ids and logits of each record's `top_m` candidates: the picks, then the others, each in order of logit.

    The logits in a record must not rise, so an expert that was not picked gets at most the lowest logit of a pick.
    """
    not_picked = np.ones(logits.shape, bool)
    np.put_along_axis(not_picked, picks, False, -1)
    if (np.count_nonzero(~not_picked, axis=-1) < picks.shape[-1]).any():
        raise InputError("its router picks the same expert twice for one token, which a trace cannot hold")
    ids = np.lexsort((-logits, not_picked))[..., :top_m]
    return ids, np.minimum.accumulate(np.take_along_axis(logits, ids, -1), axis=-1)


class Recording(NamedTuple):
    shape: tuple[int, ...]
    """The trace's tokens, layers, experts, and candidates per record."""
    top_k: int
    notes: list[str]


class Recorder:
    """A loaded model. Code that comes with a model is never run."""

    def __init__(self, name: str, device: str = "cpu") -> None:
        try:
            import torch
        except ImportError:
            raise UsageError("recording needs PyTorch: install servecheck with its [record] extra") from None
        import transformers

        from servecheck.reference.cache.importing.routers import RouterWatcher

        library: Any = transformers
        with _as_usage_error(f"cannot load the model {name} on {device}"):
            config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
            if "expert" not in config.to_json_string(use_diff=False):
                raise UsageError(f"{name}: not a mixture-of-experts model: its configuration names no experts")
            if config.is_encoder_decoder:
                raise UsageError(f"{name}: an encoder-decoder model routes two texts, and a trace holds only one")
            self._max_context = getattr(config.get_text_config(), "max_position_embeddings", None)
            self._tokenizer = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            # Most processors emulate 16-bit arithmetic, which is many times slower.
            dtype = torch.float32 if device == "cpu" else "auto"
            model = library.AutoModel.from_pretrained(name, dtype=dtype, trust_remote_code=False).to(device).eval()
        self.name, self._routers = name, RouterWatcher(model, name)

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
    ) -> Recording:
        """Write the trace of these tokens. The model reads them in separate windows of `context` tokens."""
        context = min(context, self._max_context or context)
        windows = (self._route(tokens[first : first + context]) for first in range(0, len(tokens), context))
        first = next(windows)
        (_, layers, experts), top_k = first.scores.shape, first.picks.shape[-1]
        not_by_logit = 0

        def chunks() -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
            nonlocal not_by_logit
            for scores, picks in chain([first], windows):
                logits = as_logits(scores, top_m)
                lowest_pick = np.take_along_axis(logits, picks, -1).min(-1)
                not_by_logit += int((lowest_pick < np.sort(logits)[..., -top_k]).sum())
                yield ranked(logits, picks, top_m)
                advance(len(scores))

        try:
            written = write_trace(output, experts, chunks(), top_k=top_k, private=private)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        notes = self._routers.notes(experts)
        if not_by_logit:
            notes.append(
                f"in {not_by_logit} of {written * layers} records its picks are not the experts with the highest "
                "logits. The picks are exact, but the order of the other candidates is an estimate, and so are replays "
                "with near-pick, inv-router, a keep map or a lambda above 0"
            )
        return Recording((written, layers, experts, min(top_m, experts)), top_k, [f"{self.name}: {n}" for n in notes])

    def _route(self, window: Sequence[int]) -> "Routing":
        with _as_usage_error(f"cannot run the model {self.name} on the text"):
            return self._routers.run(list(window))


@contextmanager
def _as_usage_error(what_failed: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # noqa: BLE001 (the hub, safetensors and torch share no class of error)
        reason = printable(str(error).strip().partition("\n")[0], 400)
        raise UsageError(f"{what_failed}: {reason}") from None
