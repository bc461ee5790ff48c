"""The verdict of `servecheck worker --chaos` on the client that it has served."""

from servecheck.conformance.client.faulty_worker.catalogue import FAULTS
from servecheck.conformance.client.faulty_worker.server import ChaosServer
from servecheck.conformance.dspk.live.recorder import Recorder
from servecheck.conformance.results import Report
from servecheck.reference.text import counted


def chaos_report(server: ChaosServer, recorder: Recorder, *, strict: bool) -> Report:
    report = recorder.audit.report(f"traffic to {server.address}", strict=strict, exercised=server.exercised)
    report.errors += recorder.errors
    if all(FAULTS[name].harmless for name in server.done):
        report.errors.append("the worker never misbehaved, so nothing was tested; send more STEPs, or lower --every")
    summary = f"The worker misbehaved {counted(server.done.total(), 'time')}, in {counted(len(server.done), 'way')}."
    report.figures["chaos"] = {"summary": summary, **server.done}
    return report
