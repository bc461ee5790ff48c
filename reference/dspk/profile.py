"""A DSPK profile: the shape of one model, and the settings of its worker."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servecheck.reference.dspk.messages import Hello
from servecheck.reference.errors import UsageError
from servecheck.reference.profiles import read_profile
from servecheck.spec.dspk.layouts import MAX_TAPS, SampleMode

DEFAULT_PROFILE = "deepseek-v41"
BF16_BYTES = 2


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A model's shape and a worker's limits. `spec/dspk/schemas/profile.schema.json` describes each field."""

    name: str = "unnamed"
    hidden: int
    tap_layer_ids: tuple[int, ...]
    noise_token_id: int
    vocab_size: int
    max_model_len: int
    num_spec: int = 5
    window: int = 128
    max_slots: int = 4
    max_rows_per_step: int = 512
    tp_size: int = 1
    drafter_identity: bytes = hashlib.sha256(b"servecheck hash drafter").digest()
    markov_identity: bytes = hashlib.sha256(b"servecheck markov head").digest()
    confidence_tolerance: float = 0.01
    margin_tolerance: float = 0.25
    states_tolerance: bool = False
    """Whether the profile's file states a tolerance. If not, the suite uses the noise that it measures."""
    test_double: bool = False

    @property
    def row_bytes(self) -> int:
        """The size of one row: 2 bytes for each hidden value of each tapped layer."""
        return BF16_BYTES * len(self.tap_layer_ids) * self.hidden

    def hello(self, *, sampled: bool = False) -> Hello:
        """The HELLO that a worker with this profile accepts."""
        copied = {name: getattr(self, name) for name in Hello._fields if hasattr(self, name)}
        return Hello(**copied)._replace(
            n_taps=len(self.tap_layer_ids),
            tap_layer_ids=(*self.tap_layer_ids, *[0] * MAX_TAPS)[:MAX_TAPS],
            sample_mode=SampleMode.TOP32 if sampled else SampleMode.GREEDY,
            client_name=b"servecheck",
        )


def load_profile(name_or_file: str | Path | None = None) -> Profile:
    """Load a built-in profile by name, a JSON file by path, or else the default. Raises UsageError if it is invalid."""
    source = DEFAULT_PROFILE if name_or_file is None else name_or_file
    values: dict[str, Any] = {"name": Path(source).stem}
    for key, value in read_profile("dspk", source).items():
        if key.endswith("_identity"):
            values[key] = bytes.fromhex(value)
        elif key == "tap_layer_ids":
            values[key] = tuple(map(int, value))
        elif key.endswith("_tolerance"):
            if not value < float("inf"):
                raise UsageError(f"profile {source}, at /{key}: {value} is not a finite number")
            values[key], values["states_tolerance"] = value, True
        elif key != "$schema":
            # `int`, because the schema accepts 128.0 as an integer.
            values[key] = value if key in ("name", "test_double") else int(value)
    return Profile(**values)
