"""Servers that each break one rule. A case of that rule must catch each."""

FAULTS = {}
"""Each breaks a MUST."""
SHOULD_VIOLATIONS = {}
"""Each breaks a SHOULD, and no MUST."""
