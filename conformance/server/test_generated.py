"""Random traffic from a Hypothesis state machine. Each answer must agree with its baseline."""

import contextlib
import math

from hypothesis.errors import Flaky

from servecheck.conformance.cases import Violation, rule
from servecheck.conformance.evidence.machines import run_machine
from servecheck.conformance.server.comparison import both_endpoints
from servecheck.conformance.server.routes.agreement import Agreement
from servecheck.conformance.server.routes.diagnosis import HIT, NEIGHBOURS, Diagnosis
from servecheck.conformance.server.routes.machine import MachineSearch, Traffic, smallest_failure
from servecheck.conformance.server.session import ServerSession

RUNS, STEPS = 6, 5


@rule(NEIGHBOURS, HIT)
@both_endpoints
def test_random_traffic(server: ServerSession, chat: bool) -> None:
    search = MachineSearch(agreement := Agreement(server, chat))
    # Hypothesis spends its first run on the simplest traffic that it can make.
    runs = 1 + math.ceil(RUNS * agreement.share)
    # The search keeps the failure. Hypothesis calls it flaky if timing or rounding hides it on a repeat.
    with contextlib.suppress(Violation, Flaky):
        run_machine(lambda: Traffic(search), server.case.seed, runs, STEPS, shrink=True)
    if failure := smallest_failure(search):
        diagnosis = Diagnosis(agreement, failure)
        diagnosis.fail(diagnosis.likeliest_rule)
    agreement.require_evidence()
