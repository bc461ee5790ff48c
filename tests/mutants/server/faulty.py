"""Servers that each break one rule. A case of that rule must catch each."""

from tests.mutants.server.faults import counts, stops, streams

FAULTS = streams.FAULTS | stops.FAULTS | counts.FAULTS
"""Each breaks a MUST."""
SHOULD_VIOLATIONS = streams.SHOULD_VIOLATIONS | counts.SHOULD_VIOLATIONS
"""Each breaks a SHOULD, and no MUST."""
