"""What one run tests, and how."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

from servecheck.conformance.suites import BY_NAME
from servecheck.reference.secrets import remember_secrets

SUITES = tuple(BY_NAME)
STARTUP_SECONDS = 600.0
T = TypeVar("T")


def _option(default: Any, kind: type, metavar: str, description: str) -> Any:
    return field(default=default, metadata={"type": kind, "metavar": metavar, "help": description})


def _with_targets(cls: type[T]) -> type[T]:
    """Add a field to the class for each target that a suite declares, such as `worker` or `codec_cmd`."""
    for suite in BY_NAME.values():
        for target in suite.targets:
            cls.__annotations__[target.setting] = str | None
            setattr(cls, target.setting, _option(None, str, target.metavar, target.help))
    return cls


def flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


@dataclass(frozen=True)
@_with_targets
class Settings:
    """Each field is an option: `--NAME` of `servecheck run`, and `--servecheck-NAME` of pytest."""

    # `_with_targets` adds every target. These are declared too, because code reads them by name.
    worker: str | None = None
    worker_cmd: str | None = None
    profile: str | None = _option(None, str, "NAME|FILE", "The shape of the DSPK worker's model.")
    timeout: float = _option(10.0, float, "SECONDS", "How long to wait for one answer.")
    seed: int = _option(0, int, "N", "Seeds the generated cases.")
    effort: int = _option(1, int, "N", "Generate N times as many random test inputs.")
    strict: bool = _option(False, bool, "", "Fail the run on a broken SHOULD rule too.")
    known_failures: str | None = _option(None, str, "FILE", "Case ids and rule ids that are expected to fail.")
    startup_timeout: float | None = _option(
        None,
        float,
        "SECONDS",
        f"How long a worker or server may take to start: {STARTUP_SECONDS:g} with a command, else 0.",
    )

    _: KW_ONLY
    server: str | None = None
    server_cmd: str | None = None
    model: str | None = _option(
        None, str, "NAME", "The model that the server suite tests: by default the first listed."
    )

    def __post_init__(self) -> None:
        remember_secrets(value for value in vars(self).values() if isinstance(value, str))

    def target(self, suite: str) -> str | None:
        """The URL or command that the user gave for a suite."""
        given = (getattr(self, target.setting) for target in reversed(BY_NAME[suite].targets))
        return next((each for each in given if each is not None), None)

    @property
    def targeted_suites(self) -> tuple[str, ...]:
        return tuple(suite for suite in SUITES if self.target(suite) is not None)

    def problem(self) -> str | None:
        """A message that says what is wrong with these settings, or None if they are valid."""
        for suite in self.targeted_suites:
            # An unset variable in a CI script must not end up testing the reference.
            if not str(self.target(suite)).strip():
                return f"the target for the {suite} suite is empty"
        for option, seconds in ("--timeout", self.timeout), ("--startup-timeout", self.startup_timeout):
            if seconds is not None and not 0 < seconds <= 86400:
                return f"{option} must be above 0 and at most 86400 seconds, not {seconds}"
        if self.effort < 1:
            return f"the effort must be at least 1, not {self.effort}"
        return None
