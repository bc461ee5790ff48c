"""The operations of a codec's adapter, and the check of those that an adapter declares."""

import json

from servecheck.conformance.cases import CannotRun
from servecheck.reference.text import printable
from servecheck.vectors.dspk.forms import MESSAGES

OPERATIONS = {
    "decode": MESSAGES,
    "encode": MESSAGES,
    "validate_reply": ("step_reply", "sampled_step_reply"),
    "validate_q": ("sampled_step_reply",),
}


def declared_jobs(declared: object) -> frozenset[str]:
    """Turn the answer to `describe` into the set of `operation:message` pairs that the adapter supports."""
    by_name = {operation: [f"{operation}:{each}" for each in messages] for operation, messages in OPERATIONS.items()}
    by_name |= {job: [job] for jobs in by_name.values() for job in jobs}
    advice = f"list some of {', '.join(OPERATIONS)}, each alone or with a message as in decode:step"
    if not isinstance(declared, list) or not declared:
        raise CannotRun(f"the adapter declares no operation, so there is nothing to test: {advice}")
    for name in declared:
        if not isinstance(name, str) or name not in by_name:
            raise CannotRun(f"the adapter declares {printable(json.dumps(name), 100)}, which is unknown: {advice}")
    return frozenset(job for name in declared for job in by_name[name])
