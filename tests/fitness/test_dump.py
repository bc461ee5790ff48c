"""`servecheck parity --trusted FILE.npz`."""

import runpy
import sys
from dataclasses import replace

import numpy as np
import pytest

from servecheck.conformance.dspk.deployment import draft_dump
from servecheck.conformance.dspk.deployment.evidence import PARITY
from servecheck.reference.dspk.worker import Worker
from tests.fitness.drafters import CORRECT, FAULTY, Trusted
from tests.fitness.support import TINY, findings
from tests.support import ROOT, rules_with


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    """What the example writes."""
    path = tmp_path_factory.mktemp("dump") / "drafts.npz"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["", str(path)])
        runpy.run_path(str(ROOT / "examples/fitness/write_dump.py"))
    with np.load(path) as file:
        return dict(file)


@pytest.fixture
def parity(serve, command, arrays, tmp_path):
    """Compares a worker with the example's dump, in which `changes` replace arrays. None removes one."""

    def run(*options, worker=None, **changes):
        changed = arrays | {name: change and change(arrays[name]) for name, change in changes.items()}
        np.savez_compressed(path := tmp_path / "dump.npz", **{k: v for k, v in changed.items() if v is not None})
        url = serve(worker or Worker(TINY, drafter=Trusted(TINY, follows_batch=False)))
        return command("parity", "--worker", url, "--trusted", path, "--profile", "tiny", *options)

    return run


def as_floats(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def with_value(index, value):
    def change(array):
        array = array.copy()
        array[index] = value
        return array

    return change


def test_other_rounding_passes_and_another_model_fails(parity):
    code, report = parity(worker=Worker(TINY, drafter=CORRECT["never rounds twice alike"](TINY)))
    assert (code, report["figures"]["agreement"]["drafts"], report["err"]) == (0, 200, "")
    code, report = parity("--drafts", 60, worker=Worker(TINY, drafter=FAULTY["swapped taps"][0](TINY)))
    assert (code, rules_with(report, "failed")) == (1, {PARITY})
    assert "of the dump" in findings(report, PARITY)[0]["exchange"][0]["title"]
    assert "only 60 of the 200 drafts" in report["err"]


@pytest.mark.parametrize(
    "form",
    [
        as_floats,
        lambda bits: as_floats(bits).astype(np.float64) * (1 - 2**-12),  # rounds back to the same bfloat16
        lambda bits: bits.view(np.int16),
        lambda bits: bits.view("V2"),  # how numpy saves the bfloat16 of ml_dtypes
        lambda bits: bits.astype(">u2"),
        lambda bits: np.asfortranarray(bits.reshape(-1, 3, TINY.hidden)),
    ],
)
def test_every_form_of_the_rows_gives_the_same_drafts(parity, form):
    plain, other = (parity("--drafts", 8, rows=each)[1]["figures"] for each in (np.copy, form))
    assert plain == other


def test_margins_are_optional_and_the_worker_may_be_sampled_or_take_few_rows(parity):
    profile = replace(TINY, max_rows_per_step=3)
    code, report = parity("--drafts", 40, margin=None, worker=Worker(profile, sampled=True, drafter=Trusted(TINY)))
    assert (code, report["figures"]["agreement"]["drafts"]) == (0, 40)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"confidence": None, "rows": None}, "it lacks the arrays rows, confidence"),
        ({"rows": lambda a: a.astype(np.int64)}, "rows must be a 2-D or 3-D array of floats or of bfloat16 bits"),
        ({"rows": lambda a: a[:, :4]}, "a row has 4 values, but the worker's has 12"),
        ({"rows": with_value((1, 0), 0x7FC0)}, "rows[1] has a NaN or an infinity"),
        ({"rows": lambda a: as_floats(a).astype(np.float64) * 1e300}, "rows[0] has a NaN or an infinity"),
        ({"rows": lambda a: a[:100]}, "(the window must lie within rows)"),
        ({"anchor_pos": lambda a: a / 1}, "anchor_pos must be a 1-D array of integers, not float64"),
        ({"anchor_pos": lambda a: a[1:]}, "anchor_pos has the shape (199,), but draft_ids has (200, 5)"),
        ({"anchor_pos": with_value(7, 0)}, "anchor_pos[7] is 0, not from 8 to 327680"),
        ({"window_rows": with_value(3, 9)}, "window_rows[3] is 9, not from 1 to 8"),
        ({"draft_ids": with_value((2, 4), -1)}, "draft_ids[2, 4] is -1, not from 0 to 129279"),
        ({"draft_ids": lambda a: a.astype(object)}, "each must be a plain array of numbers"),
        ({"draft_ids": lambda a: a[0, 0]}, "draft_ids must be a 2-D array of integers"),
        ({"confidence": with_value((0, 1), np.nan)}, "confidence[0, 1] is nan, not from 0 to 1"),
        (dict.fromkeys(("draft_ids", "confidence", "margin"), lambda a: a[:, :3]), "a draft has 3 tokens"),
    ],
)
def test_a_bad_dump_is_explained(parity, changes, message):
    code, report = parity(**changes)
    assert (code, "dump.npz: " in report["err"], message in report["err"]) == (2, True, True), report["err"]


def test_an_empty_or_oversized_dump(parity, arrays, monkeypatch):
    code, report = parity(**dict.fromkeys(arrays, lambda a: a[:0]))
    assert (code, "there is no draft to compare" in report["err"]) == (2, True)
    monkeypatch.setattr(draft_dump, "MAX_BYTES", 1000)
    code, report = parity()
    assert (code, "larger than the limit" in report["err"]) == (2, True)


@pytest.mark.parametrize(("content", "message"), [(None, "No such file"), (b"", "not an .npz"), (b"{}\n", "--capture")])
def test_a_file_that_is_no_dump(command, serve, tmp_path, content, message):
    path = tmp_path / "dump.npz"
    if content is not None:
        path.write_bytes(content)
    code, report = command("parity", "--worker", serve(), "--trusted", path)
    assert (code, message in report["err"]) == (2, True)
