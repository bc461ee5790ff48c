"""An audit in the terminal: the result on stdout, the findings on stderr."""

import json

from servecheck.reference.gate import Audit
from servecheck.reference.text import counted, printable
from servecheck.terminal import complain, warn


def print_findings(audit: Audit, directory: str, *, prefix: str = "") -> None:
    for fault in audit.faults:
        (warn if fault.is_warning else complain)(printable(f"{prefix}{fault}"))
    if not audit.passed:
        warnings = sum(fault.is_warning for fault in audit.faults)
        tally = f"{counted(len(audit.faults) - warnings, 'fault')}, {counted(warnings, 'warning')}"
        rules = ", ".join(dict.fromkeys(fault.rule for fault in audit.faults))
        complain(f"{printable(directory)} is refused: {tally} ({rules}); `servecheck spec show RULE` explains a rule")


def print_audit(audit: Audit, directory: str) -> int:
    """Returns the exit code."""
    print_findings(audit, directory)
    if audit.passed:
        print(json.dumps(audit.result, indent=2))
    return 0 if audit.passed else 1
