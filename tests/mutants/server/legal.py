"""Servers that differ from the reference as real engines do, and keep every MUST."""

from tests.mutants.server import legal_engines, legal_responses
from tests.mutants.server.variant import variant

LEGAL = {
    "reference": variant(""),
    **legal_responses.LEGAL,
    **legal_engines.LEGAL,
}
