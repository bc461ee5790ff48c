"""Trusted drafts from a drafter that does not speak DSPK, saved as an .npz file. docs/fitness.md has the format."""

import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from servecheck.conformance.cases import CannotRun
from servecheck.conformance.dspk.deployment.compared_drafts import DraftPool, Origin, drafts_from
from servecheck.conformance.dspk.deployment.timed_connection import TimedConnection
from servecheck.conformance.dspk.entries import entry
from servecheck.conformance.dspk.live.rows import FINITE_ROWS, bad_rows
from servecheck.conformance.dspk.session import Session, WorkerDraft
from servecheck.reference.progress import Advance

MAX_BYTES = 4 << 30
"""The largest total size of the arrays after decompression. They are loaded into memory."""
_LARGEST = np.finfo(np.float32).max
_INTEGERS, _FLOATS = "iu", "f"
_PER_DRAFT = {
    "draft_ids": (2, _INTEGERS),
    "first_row": (1, _INTEGERS),
    "window_rows": (1, _INTEGERS),
    "anchor_pos": (1, _INTEGERS),
    "anchor_token": (1, _INTEGERS),
    "confidence": (2, _FLOATS),
    "margin": (2, _FLOATS),
}
"""The arrays whose first axis is the drafts, each with its number of dimensions and numpy's letters for its dtype."""


class DraftDump:
    """Raises CannotRun, with the file's name and the cause, if the file is not a dump or does not fit the worker."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._arrays = arrays = self._load()
        if missing := [name for name in ("rows", *_PER_DRAFT) if name not in arrays and name != "margin"]:
            self._refuse(f"it lacks the arrays {', '.join(missing)}; docs/fitness.md describes the format")
        rows, ids = arrays["rows"], arrays["draft_ids"]
        if rows.ndim not in (2, 3) or not (rows.dtype.kind == "f" or rows.dtype.str[1:] in ("u2", "i2", "V2")):
            self._refuse(f"rows must be a 2-D or 3-D array of floats or of bfloat16 bits (uint16), not {_type(rows)}")
        for name in filter(arrays.__contains__, _PER_DRAFT):
            dimensions, kinds = _PER_DRAFT[name]
            if arrays[name].ndim != dimensions or arrays[name].dtype.kind not in kinds:
                wanted = f"{dimensions}-D array of {'floats' if kinds == _FLOATS else 'integers'}"
                self._refuse(f"{name} must be a {wanted}, not {_type(arrays[name])}")
            if arrays[name].shape != ids.shape[:dimensions]:
                self._refuse(f"{name} has the shape {arrays[name].shape}, but draft_ids has {ids.shape}")
        self.drafts = len(ids)

    def run(self, worker: TimedConnection, pool: DraftPool, drafts: int, advance: Advance) -> None:
        """Send the window of each of the first drafts to the worker as a new request, normally and perturbed."""
        session, arrays = worker.session, self._arrays
        self._require_fit(session)
        worker.new_session()
        for number in range(min(drafts, self.drafts)):
            rows, slot = self._window(number), number % session.slots
            normal, perturbed = (self._draft(worker, number, slot, rows, flag) for flag in (False, True))
            tokens, confidence, margin = (
                tuple(arrays[name][number].tolist()) if name in arrays else ()
                for name in ("draft_ids", "confidence", "margin")
            )
            trusted = WorkerDraft(normal.entry, (0,) * len(rows), tokens, confidence, margin) if normal else None
            pool.add(Origin(f"draft {number} of the dump, slot {slot}"), trusted, normal, perturbed)
            advance(1)

    def _draft(
        self, worker: TimedConnection, number: int, slot: int, rows: list[bytes], perturbed: bool
    ) -> WorkerDraft | None:
        session, token = worker.session, int(self._arrays["anchor_token"][number])
        first_pos, generation = int(self._arrays["anchor_pos"][number]) - len(rows), 1 + 2 * number + perturbed
        for start in range(0, len(rows), session.step_rows):  # a window may be more than one STEP can carry
            planned = entry(
                slot=slot,
                generation=generation,
                first_pos=first_pos + start,
                rows=rows[start : start + session.step_rows],
                anchor_token=token,
                new_gen=not start,
            )
            drafts = drafts_from(worker, session.build(planned, step_id=session.seq), perturbed=perturbed)
        return drafts.get(0)

    def _window(self, number: int) -> list[bytes]:
        first, count = (int(self._arrays[name][number]) for name in ("first_row", "window_rows"))
        values = self._arrays["rows"][first : first + count].reshape(count, -1)
        if values.dtype.kind == "f":
            # A bfloat16 is the upper half of a float32. Round to the nearest one, and ties to an even one.
            wide = np.where(np.abs(values) <= _LARGEST, values, np.inf).astype(np.float32).view(np.uint32)
            values = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16
        bits = (values.view("<u2") if values.dtype.kind == "V" else values).astype("<u2")
        if (is_bad := bad_rows(bits)[FINITE_ROWS]).any():
            self._refuse(f"rows[{first + int(is_bad.argmax())}] has a NaN or an infinity")
        return [row.tobytes() for row in bits]

    def _require_fit(self, session: Session) -> None:
        arrays, terms = self._arrays, session.terms
        if (width := int(np.prod(arrays["rows"].shape[1:]))) != terms.limits.row_bytes // 2:
            self._refuse(f"a row has {width} values, but the worker's has {terms.limits.row_bytes // 2}")
        if (depth := arrays["draft_ids"].shape[1]) != terms.num_spec:
            self._refuse(f"a draft has {depth} tokens, but the worker's has {terms.num_spec}")
        self._require_range("window_rows", 1, terms.window, "the worker's window")
        sizes = arrays["window_rows"].astype(np.int64)
        self._require_range("first_row", 0, len(arrays["rows"]) - sizes, "the window must lie within rows")
        self._require_range("anchor_pos", sizes, terms.max_model_len, "its window_rows, and max_model_len")
        for name in "anchor_token", "draft_ids":
            self._require_range(name, 0, terms.vocab_size - 1, "the vocabulary")
        self._require_range("confidence", 0, 1, "a probability")
        if "margin" in arrays:
            self._require_range("margin", 0, _LARGEST, "the best logit minus the second best")

    def _require_range(self, name: str, lowest: Any, highest: Any, why: str) -> None:
        """Each bound is one number, or an array with one for each draft."""
        values, lowest, highest = np.broadcast_arrays(self._arrays[name], lowest, highest)
        if len(outside := np.argwhere(~((lowest <= values) & (values <= highest)))):
            at = tuple(outside[0])
            self._refuse(f"{name}{outside[0].tolist()} is {values[at]}, not from {lowest[at]} to {highest[at]} ({why})")

    def _load(self) -> dict[str, NDArray[Any]]:
        if self.path.exists() and not self.path.is_file():
            self._refuse("not a regular file")
        try:
            with zipfile.ZipFile(self.path) as archive:
                members = {name: f"{name}.npy" for name in ("rows", *_PER_DRAFT) if f"{name}.npy" in archive.namelist()}
                if sum(archive.getinfo(member).file_size for member in members.values()) > MAX_BYTES:
                    self._refuse(f"its arrays are larger than the limit of {MAX_BYTES >> 30} GiB; dump fewer drafts")
                # By default read_array refuses pickled objects, which could run code.
                return {name: np.lib.format.read_array(archive.open(member)) for name, member in members.items()}
        except zipfile.BadZipFile as error:
            self._refuse(f"not an .npz file as numpy.savez writes it ({error}); for a capture, use --capture")
        except OSError as error:
            self._refuse(f"cannot read it: {error.strerror or error}")
        except (ValueError, EOFError, zlib.error, RuntimeError, MemoryError, SyntaxError, TokenError) as error:
            self._refuse(f"an array in it cannot be read ({error}); each must be a plain array of numbers")

    def _refuse(self, reason: str) -> NoReturn:
        raise CannotRun(f"{self.path}: {reason}")


def _type(array: NDArray[Any]) -> str:
    return f"{array.dtype} of the shape {array.shape}"
