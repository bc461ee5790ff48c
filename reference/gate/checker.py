"""Runs every check on a bundle."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from servecheck.reference.errors import UsageError
from servecheck.reference.gate.bundle import BenchmarkRun, Bundle, is_schema_5
from servecheck.reference.gate.checks.config import check_configs
from servecheck.reference.gate.checks.digests import prompt_text, verify_binary, verify_input
from servecheck.reference.gate.checks.samples import check_across_samples, check_sample
from servecheck.reference.gate.findings import Field, FileFinding, FindingList
from servecheck.reference.gate.profile import DEFAULT_PROFILE, load_profile, own_profile, sample_numbers
from servecheck.reference.gate.result import result_of, workload_of
from servecheck.reference.progress import Progress, no_progress


class CheckedBundle(NamedTuple):
    """What `check_bundle` found out about a bundle."""

    directory: str
    strict: bool
    faults: tuple[FileFinding, ...]
    """Every broken rule, warnings included. `str()` of one gives its rule, its place and what was wrong."""
    result: dict[str, Any] | None = None
    """The figures as `gate check` prints them (spec/gate/schemas/result.schema.json), or None if it was refused."""
    workload: dict[str, Any] | None = None
    """The model, prompt and limits that were measured, or None if it was refused."""
    files: tuple[Path, ...] = ()
    """The files that the checker read."""

    @property
    def passed(self) -> bool:
        """Whether the bundle breaks no MUST rule and, if the check was strict, no SHOULD rule."""
        return self.result is not None


def check_bundle(
    directory: str | Path,
    binary: str | Path | None = None,
    *,
    profile: str | Path | None = None,
    strict: bool = False,
    min_speedup: float | None = None,
    model: str | Path | None = None,
    prompt: str | Path | None = None,
    progress: Progress = no_progress,
) -> CheckedBundle:
    """Check that the latencies and the speed-up which a gate bundle claims follow from its evidence.

    Args:
        directory: The bundle's folder.
        binary: A copy of the server's executable, whose SHA-256 must be the one that the bundle recorded.
        profile: The name or file of the engine's profile. By default a bundle of gate schema 5 uses its own
            profile.json, and an older one the built-in profile `gem`.
        strict: Also refuse a bundle that has only warnings.
        min_speedup: Also refuse a bundle whose speed-up is below this.
        model, prompt: Where these files are now, if not at the paths that the bundle records.
        progress: Shows the progress of hashing a large file.

    Returns:
        The findings and, if the bundle passed, its figures. A missing or malformed bundle is a finding, not an error.

    Raises:
        UsageError: `directory` is an empty string, `profile` is unknown or invalid, or `min_speedup` is not above 0.
        OSError: `model` or `prompt` was given and cannot be read.
    """
    if directory == "":  # an unset variable in a script must not end up checking the current directory
        raise UsageError("the name of the bundle's directory is empty")
    if min_speedup is not None and not 0 < min_speedup < math.inf:
        raise UsageError(f"--min-speedup must be a factor above 0, such as 5, not {min_speedup}")
    engine, findings = None if profile is None else load_profile(profile), FindingList()
    try:
        bundle = Bundle(Path(directory), findings)
    except OSError as error:
        findings.add("gate.files.present", Field(str(directory)), "a bundle's directory", str(error.strerror).lower())
        return CheckedBundle(str(directory), strict, tuple(findings.found))
    config = bundle.document("gate-config.json", "gate-config")
    engine = engine or (own_profile(bundle) if is_schema_5(bundle, config) else load_profile(DEFAULT_PROFILE))
    if not engine:
        return CheckedBundle(
            str(directory), strict, _safe_to_show(findings.found, bundle.outside_links), files=tuple(bundle.files)
        )
    run, moved_prompt = BenchmarkRun(bundle, findings, engine, config), Path(prompt) if prompt else None
    printed, text = check_configs(run), prompt_text(run, moved_prompt)
    samples = [check_sample(run, number, text) for number in sample_numbers(engine)]
    check_across_samples(run, samples, min_speedup)
    digests: dict[str, object] = {
        "model_digest_verified": verify_input(run, "model", Path(model) if model else None, progress),
        "prompt_digest_verified": verify_input(run, "prompt", moved_prompt, progress),
        "binary_digest_verified": bool(binary),
        "frozen_binary_sha256": verify_binary(run, Path(binary), progress) if binary else None,
    }

    found = _safe_to_show(findings.found, bundle.outside_links)
    if any(strict or not finding.is_warning for finding in found):
        return CheckedBundle(str(directory), strict, found, files=tuple(bundle.files))
    result = result_of(run, printed, digests, samples)
    return CheckedBundle(str(directory), strict, found, result, workload_of(run, samples), tuple(bundle.files))


def _safe_to_show(findings: list[FileFinding], outside_links: list[str]) -> tuple[FileFinding, ...]:
    """Remove the values from all findings if a file of the bundle is a symbolic link to a file outside it.

    The outside file may be private, and a finding about any other file could quote it as the expected value.
    """
    if not outside_links:
        return tuple(findings)
    withheld = f"values that are not shown, as {outside_links[0]} links outside the bundle (check a `cp -RL` copy)"
    return tuple(Field(each.file, line=each.line).finding(each.rule, "the rule to hold", withheld) for each in findings)
