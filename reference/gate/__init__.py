"""The gate checker: `check_bundle` audits a bundle, and `compare.compare_audits` sets two side by side."""

from servecheck.reference.gate.audit import Audit, check_bundle
from servecheck.reference.gate.faults import Fault
from servecheck.reference.gate.profile import DEFAULT_PROFILE

__all__ = ["DEFAULT_PROFILE", "Audit", "Fault", "check_bundle"]
