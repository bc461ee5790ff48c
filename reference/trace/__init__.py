"""Exact prefix traces: prepare, import, verify, export and report on bundles."""

from servecheck.reference.trace.analysis.export import export_frontier, export_mooncake, write_frontier
from servecheck.reference.trace.analysis.summary import TraceReport, report
from servecheck.reference.trace.ingest.importing import import_trace
from servecheck.reference.trace.ingest.options import ImportOptions, PrepareOptions
from servecheck.reference.trace.ingest.preparing import prepare
from servecheck.reference.trace.store.identity import block_identities
from servecheck.reference.trace.verification.verifying import Verification, verify

__all__ = [
    "ImportOptions",
    "PrepareOptions",
    "TraceReport",
    "Verification",
    "block_identities",
    "export_frontier",
    "export_mooncake",
    "import_trace",
    "prepare",
    "report",
    "verify",
    "write_frontier",
]
