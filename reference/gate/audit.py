"""Runs every check on a bundle."""

from pathlib import Path
from typing import Any, NamedTuple

from servecheck.reference.errors import UsageError
from servecheck.reference.gate.bundle import Bundle, Run, is_open
from servecheck.reference.gate.checks.config import check_configs
from servecheck.reference.gate.checks.digests import prompt_text, verify_binary, verify_input
from servecheck.reference.gate.checks.samples import check_sample, check_together
from servecheck.reference.gate.faults import Fault, Faults, Field
from servecheck.reference.gate.profile import DEFAULT_PROFILE, load_profile, own_profile, sample_numbers
from servecheck.reference.gate.result import result_of, workload_of
from servecheck.reference.progress import Progress, no_progress


class Audit(NamedTuple):
    faults: tuple[Fault, ...]
    """Every finding, warnings too."""
    result: dict[str, Any] | None = None
    """The result JSON, if the bundle passed."""
    workload: dict[str, Any] | None = None
    """If it passed, what was measured."""
    files: tuple[Path, ...] = ()
    """The evidence that was read."""

    @property
    def passed(self) -> bool:
        return self.result is not None


def check_bundle(
    directory: str | Path,
    binary: str | Path | None = None,
    *,
    profile: str | Path | None = None,
    strict: bool = False,
    model: str | Path | None = None,
    prompt: str | Path | None = None,
    progress: Progress = no_progress,
) -> Audit:
    """Audit a bundle. `model` and `prompt` say where those files lie now; `strict` makes a warning fail it.

    Without a `profile`, a bundle of gate schema 5 is held to its own, and an older one to the default.
    Nothing in a bundle raises. A bad profile raises UsageError, and a `model` or `prompt` that is not there OSError.
    """
    if directory == "":  # an unset variable in a script must not end up checking the current directory
        raise UsageError("the name of the bundle's directory is empty")
    engine, faults = None if profile is None else load_profile(profile), Faults()
    try:
        bundle = Bundle(Path(directory), faults)
    except OSError as error:
        faults.add("gate.files.present", Field(str(directory)), "a bundle's directory", str(error.strerror).lower())
        return Audit(tuple(faults.found))
    gate = bundle.document("gate-config.json", "gate-config")
    engine = engine or (own_profile(bundle) if is_open(bundle, gate) else load_profile(DEFAULT_PROFILE))
    if not engine:
        return Audit(_safe_to_show(faults.found, bundle.outside_links), files=tuple(bundle.files))
    run, moved_prompt = Run(bundle, faults, engine, gate), Path(prompt) if prompt else None
    printed, text = check_configs(run), prompt_text(run, moved_prompt)
    samples = [check_sample(run, number, text) for number in sample_numbers(engine)]
    check_together(run, samples)
    digests: dict[str, object] = {
        "model_digest_verified": verify_input(run, "model", Path(model) if model else None, progress),
        "prompt_digest_verified": verify_input(run, "prompt", moved_prompt, progress),
        "binary_digest_verified": bool(binary),
        "frozen_binary_sha256": verify_binary(run, Path(binary), progress) if binary else None,
    }

    found = _safe_to_show(faults.found, bundle.outside_links)
    if any(strict or not fault.is_warning for fault in found):
        return Audit(found, files=tuple(bundle.files))
    result = result_of(run, printed, digests, samples)
    return Audit(found, result, workload_of(run, samples), tuple(bundle.files))


def _safe_to_show(faults: list[Fault], outside_links: list[str]) -> tuple[Fault, ...]:
    """One file's values and keys turn up in the findings of others, so a link to the outside silences them all."""
    if not outside_links:
        return tuple(faults)
    withheld = f"values that are withheld, as {outside_links[0]} links outside the bundle (check a `cp -RL` copy)"
    return tuple(fault._replace(pointer="", expected="the rule to hold", actual=withheld) for fault in faults)
