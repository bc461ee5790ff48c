"""Regenerates and checks a contract's golden files, and keeps released versions as they are."""

import contextlib
import errno
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from servecheck import spec
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import atomic_folder, atomic_path, write_files, write_text
from servecheck.spec.declarations import fingerprint
from servecheck.spec.prose import prose_path, refreshed_prose
from servecheck.spec.rules import all_rules, rules_of
from servecheck.vectors import store
from servecheck.vectors.changes import Change, Kind, differences, file_changes, spec_changes
from servecheck.vectors.releases import Release, digests, known_versions, read_release, record_path
from servecheck.vectors.validation import invalid_cases

T = TypeVar("T")
_DAMAGE = {Kind.ADDED: "does not belong there", Kind.REMOVED: "is missing", Kind.CHANGED: "was edited"}


@dataclass
class Plan:
    """What regenerating a contract would do. Nothing is written until `apply`."""

    contract: str
    version: int
    files: dict[str, bytes]
    prose: str | None
    release: Release | None
    """The release record to write, or None if the version stays a draft."""
    changes: list[Change]
    """The differences from this version's stored files or, if it has none yet, from those of the version before."""
    refusals: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def plan(contract: str, *, release: bool | None = None) -> Plan:
    """Work out what regenerating would change. By default a raised version is released, and version 1 stays a draft."""
    version = spec.version(contract)
    if problem := _numbering_problem(contract):
        raise InputError(f"{contract}: {problem}")
    record, current = read_release(contract, version), _derive(contract, fingerprint)
    if record and release is False:
        raise UsageError(f"{contract} v{version} is released, so it cannot be a draft; {_how_to_bump(contract)}")
    changes = spec_changes(record.spec, current) if record else []
    if changes:
        # The changed spec may keep the vectors from building. Report the missing version bump, not that error.
        with contextlib.suppress(InputError):
            files = _derive(contract, store.build)
            changes += file_changes(_released_files(contract, version, files), files)
        return Plan(contract, version, {}, None, None, changes, [_needs_bump(contract, changes)])

    files = _derive(contract, store.build)
    if record:
        changes = file_changes(_released_files(contract, version, files), files)
    elif earlier := read_release(contract, version - 1):
        changes = spec_changes(earlier.spec, current) + file_changes(_released_files(contract, version - 1, {}), files)
    else:
        with contextlib.suppress(ValueError, LookupError, TypeError):  # a damaged draft is simply replaced
            changes = file_changes(store.stored(contract), files)
    released = bool(record) or (version > 1 if release is None else release)
    prose = _derive(contract, refreshed_prose) if prose_path(contract).exists() else None
    result = Plan(contract, version, files, prose, Release(current, digests(files)) if released else None, changes)
    if record and any(change.needs_bump for change in changes):
        result.refusals.append(_needs_bump(contract, changes))
    faults = [*invalid_cases(files, all_rules()), *_prose_gaps(contract, prose)]
    (result.refusals if released else result.warnings).extend(f"{contract} v{version}: {each}" for each in faults)
    return result


def apply(plan: Plan) -> bool:
    """Write what differs from the plan, and say whether anything did."""
    if plan.refusals:
        raise InputError("\n".join(plan.refusals))
    prose, record = prose_path(plan.contract), record_path(plan.contract, plan.version)
    new_files = plan.files != store.stored(plan.contract)
    new_prose = plan.prose != _stored_prose(plan.contract)
    new_record = plan.release != read_release(plan.contract, plan.version)
    try:
        # Everything is staged before anything is replaced.
        with contextlib.ExitStack() as staging:
            if plan.release and new_record:
                record.parent.mkdir(exist_ok=True)
                write_text(staging.enter_context(atomic_path(record)), plan.release.text())
            if plan.prose and new_prose:
                write_text(staging.enter_context(atomic_path(prose)), plan.prose)
            if new_files:
                folder = store.golden_folder(plan.contract)
                folder.parent.mkdir(exist_ok=True)
                write_files(staging.enter_context(atomic_folder(folder)), plan.files)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise UsageError(
            f"{error.filename}: the package is read-only here; regenerate in a checkout that is installed with "
            "`pip install -e .`, or copy the vectors out with `servecheck vectors export DIR`"
        ) from None
    return new_files or new_prose or new_record


def check(contract: str) -> list[str]:
    """Everything that is wrong with a contract's golden files, of every version."""
    if problem := _numbering_problem(contract):
        return [f"{contract}: {problem}"]
    problems = [each for version in range(1, spec.version(contract) + 1) for each in _check_stored(contract, version)]
    try:
        problems += _check_current(contract)
    except InputError as error:
        problems.append(str(error))
    return list(dict.fromkeys(problems))


def damage(contract: str, version: int, record: Release) -> list[str]:
    """How a released version's files differ from its record."""
    found = differences(record.files, digests(store.stored(contract, version)))
    return [f"{contract} v{version}: the file {name} {_DAMAGE[kind]}" for kind, name in found]


def _check_stored(contract: str, version: int) -> list[str]:
    record = read_release(contract, version)
    if record is None:
        return [f"{contract} v{version} is not released; run `servecheck vectors regenerate {contract} --release`"]
    if found := damage(contract, version, record):
        return found
    if version == spec.version(contract):
        return []  # `_check_current` validates the current version.
    # An old case may name a rule that a bump has dropped since.
    rules = {*all_rules(), *(name.removeprefix("rule ") for name in record.spec)}
    return [f"{contract} v{version}: {each}" for each in invalid_cases(store.stored(contract, version), rules)]


def _check_current(contract: str) -> Iterator[str]:
    planned = plan(contract)
    name, remedy = f"{contract} v{planned.version}", f"run `servecheck vectors regenerate {contract}`"
    yield from planned.refusals + planned.warnings
    if planned.refusals:
        return
    record = read_release(contract, planned.version)
    if digests(planned.files) != (record.files if record else digests(store.stored(contract))):
        drift = _listed(planned.changes) if planned.changes else "the order or spelling of cases"
        yield f"{name}: the definitions no longer give the golden files ({drift}); {remedy}"
    if planned.prose != _stored_prose(contract):
        yield f"{name}: the tables in spec.md are stale; {remedy}"


def _numbering_problem(contract: str) -> str:
    version, latest = spec.version(contract), max(known_versions(contract), default=1)
    if version < latest:
        return f"VERSION is {version}, but v{latest} exists; a version is never lowered"
    for earlier in range(1, version):
        if read_release(contract, earlier) is None:
            return f"VERSION is {version}, but v{earlier} has no release record; versions are released one by one"
    return ""


def _released_files(contract: str, version: int, built: dict[str, bytes]) -> dict[str, bytes]:
    """A version's files as released. A damaged file is taken from `built`, if that has one with the recorded digest."""
    record = read_release(contract, version)
    sources = store.stored(contract, version), built
    by_digest = {digest: files[name] for files in sources for name, digest in digests(files).items()}
    recorded = record.files if record else {}
    if lost := [name for name, digest in recorded.items() if digest not in by_digest]:
        raise InputError(
            f"{contract} v{version}: {', '.join(lost)} is not as released; restore it from version control"
        )
    return {name: by_digest[digest] for name, digest in recorded.items()}


def _stored_prose(contract: str) -> str | None:
    path = prose_path(contract)
    return path.read_text(encoding="utf-8") if path.exists() else None


def _prose_gaps(contract: str, prose: str | None) -> list[str]:
    if prose is None:
        return ["there is no spec.md"]
    sections = dict.fromkeys(rule.section for rule in rules_of(contract).values() if f"`{rule.id}`" not in prose)
    return [f"spec.md needs the lines `<!-- rules: {section} -->` and `<!-- end -->`" for section in sections]


def _derive(contract: str, step: Callable[[str], T]) -> T:
    """Run a step that imports or parses the spec's source. If someone's edit has broken it, report that in one line."""
    try:
        return step(contract)
    except spec.SpecError:
        raise
    except Exception as error:  # noqa: BLE001
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
        raise InputError(f"{contract}: the spec or its definitions do not build: {cause}") from None


def _needs_bump(contract: str, changes: list[Change]) -> str:
    listed = _listed([change for change in changes if change.needs_bump])
    return f"{contract} v{spec.version(contract)} is released, but: {listed}. Undo that, or {_how_to_bump(contract)}"


def _how_to_bump(contract: str) -> str:
    return f"raise VERSION in spec/{contract}/__init__.py to {spec.version(contract) + 1}"


def _listed(changes: list[Change], limit: int = 8) -> str:
    more = f"; and {len(changes) - limit} more" if len(changes) > limit else ""
    return "; ".join(map(str, changes[:limit])) + more
