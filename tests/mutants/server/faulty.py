"""Servers that each break one rule. A case of that rule must catch each."""

from tests.mutants.server.faults import batching, caching, counts, decoding, sampling, stops, streams

FAULTS = streams.FAULTS | stops.FAULTS | counts.FAULTS
FAULTS |= decoding.FAULTS | caching.FAULTS | batching.FAULTS | sampling.FAULTS
"""Each breaks a MUST."""
SHOULD_VIOLATIONS = streams.SHOULD_VIOLATIONS | counts.SHOULD_VIOLATIONS
SHOULD_VIOLATIONS |= caching.SHOULD_VIOLATIONS | sampling.SHOULD_VIOLATIONS
"""Each breaks a SHOULD, and no MUST."""
