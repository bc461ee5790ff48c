"""A worker's bug that needs a condition: the first finding names that condition, and the output is short."""

import pytest

from tests.dspk.test_causes import command_with
from tests.mutants.dspk.faults.edits import STORE
from tests.mutants.dspk.variant import before, on_context, on_table, slot, worker
from tests.support import servecheck

MAX_LINES = 60
APPLY = "status = slot.apply("
LOSE_NEWEST_ROW = "context = context._replace(rows=context.rows[:-1])"


def row_lost_if(condition, *edits):
    return *edits, on_context(f"if {condition}: {LOSE_NEWEST_ROW}")


BUGS = {
    "wrap": (
        "modulo W",
        before(slot, STORE, "if 0 < (n := -cut % terms.window) < len(fresh): fresh[n:] = fresh[: len(fresh) - n]"),
    ),
    "after-undrafted": (
        "after an undrafted entry",
        on_context(
            "if index and not step.entries[index - 1].req_flags & NEED_DRAFT: "
            "context = context._replace(anchor_token=step.entries[index - 1].anchor_token)"
        ),
    ),
    "slot-and-range": ("in slot 2", *row_lost_if("entry.slot == 2 and 4096 <= entry.anchor_pos < 8192")),
    "high-positions": (
        "position is 65535 or above, and only for the newest row",
        *row_lost_if("entry.anchor_pos >= 65536"),
    ),
    "batch-of-three": ("batch size is 3", *row_lost_if("len(step.entries) == 3")),
    "large-entry": ("number of rows in the entry is 6 or more", *row_lost_if("entry.n_rows > 5")),
    "after-rollback": (
        "is a rollback",
        before(slot, STORE, "if rows and kept and getattr(self, 'cut', None): fresh[0] = self.cut"),
        before(slot, STORE, "self.cut = self.rows[-1] if not rows and len(kept) < len(self.rows) else None"),
    ),
    "after-reset": (
        "after a RESET of another slot",
        worker("Slot() if mask >> index & 1 else slot", "Slot() if mask >> index & 1 or mask == 1 else slot"),
    ),
    "last-slot": (
        "in slot 3",
        before(worker, APPLY, "if entry.slot == 3 and entry.first_pos > slot.end: slot.end = entry.first_pos"),
    ),
    "with-margin": (
        "with WANT_MARGIN",
        on_table(
            "if step.header.step_flags & StepFlag.WANT_MARGIN and len(results) > 1: "
            "results[-1] = results[-1]._replace(window_rows=results[0].window_rows)"
        ),
    ),
}
"""For each bug, the words that the first finding must have, and the edits that plant it."""
QUICK = {"after-reset": "dspk.reset"}


def first_finding(name, *options):
    done = servecheck("run", "dspk", "--profile", "tiny", "--worker-cmd", command_with(BUGS[name][1:]), *options)
    print(done.stdout)
    assert done.returncode == 1
    assert len(done.stdout.splitlines()) <= MAX_LINES
    return " ".join(done.stdout.split("FAILED  ")[1].split())


@pytest.mark.parametrize("name", QUICK)
def test_one_section_alone_names_the_condition(name):
    assert BUGS[name][0] in first_finding(name, "-k", QUICK[name])


@pytest.mark.slow
def test_every_slot_is_rolled_back_in_every_range():
    condition = "entry.slot == 3 and 32768 <= cut < 65536 and fresh and len(kept) < len(self.rows) and kept"
    command = command_with([before(slot, STORE, f"if {condition}: fresh[0] = self.rows[len(kept)]")])
    done = servecheck("run", "dspk", "--profile", "tiny", "--worker-cmd", command, "-k", "random_histories", "-x")
    assert done.returncode == 1 and "in slot 3" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_the_first_finding_names_the_condition(name):
    assert BUGS[name][0] in first_finding(name)
