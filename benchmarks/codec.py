"""The speed of the DSPK and PP3Q codecs at 4 requests, as a ratio to the baselines. Exits 1 if a target is missed."""

import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import numpy as np

from benchmarks.codec_support import baseline_parser
from servecheck.reference import dspk, pp3q
from servecheck.spec.dspk.layouts import EntryFlag, ReplyFlag

REQUESTS, NEW_ROWS = 4, 4
ROUNDS, ROUND_SECONDS = 31, 0.01


class Contest(NamedTuple):
    name: str
    baseline: Callable[[], object]
    ours: Callable[[], object]
    target: float = 1.0


def contests(old: ModuleType, old_pp3q: ModuleType) -> Iterator[Contest]:
    profile = dspk.load_profile()
    limits = dspk.Limits(profile.row_bytes, profile.max_slots, profile.max_rows_per_step)

    def step_body(n_rows: int, metas: list[dspk.SampleMeta]) -> bytes:
        entries = [dspk.Entry(slot, EntryFlag.NEED_DRAFT, 0, 0, 1, 500, n_rows, 7, 500 + n_rows) for slot in range(4)]
        rows = bytes(REQUESTS * n_rows * profile.row_bytes)
        return dspk.encode_step(dspk.make_step(1, entries, rows, profile.row_bytes, metas=metas))

    rng, shape = np.random.default_rng(0), (REQUESTS, profile.num_spec)
    proposals = [pp3q.dyadic24(rng.normal(size=profile.vocab_size)) for _ in range(REQUESTS * profile.num_spec)]
    ids, q = (np.reshape(part, (*shape, -1)) for part in zip(*proposals, strict=True))
    tokens, confidence = ids[..., 0].copy(), rng.random(shape, np.float32)
    header, results = dspk.ReplyHeader(1, *shape), [dspk.EntryResult(0, profile.window, 1)] * REQUESTS
    plain = dspk.StepReply(header, results, tokens, confidence)
    reply = dspk.encode_step_reply(plain)
    margins = dspk.encode_step_reply(plain._replace(header=header._replace(reply_flags=1), margin=confidence))
    step, full = step_body(NEW_ROWS, []), step_body(profile.window, [])
    sampled_step = step_body(NEW_ROWS, [dspk.SampleMeta(42, 1)] * REQUESTS)

    yield Contest(
        "decode a STEP and its reply",
        lambda: (old.decode_step(step, *limits), old.decode_step_reply(reply)),
        lambda: (dspk.decode_step(step, limits), dspk.decode_step_reply(reply)),
    )
    for name, body in ("a STEP", step), ("a full batch", full), ("a sampled STEP", sampled_step):
        yield Contest(
            f"decode {name}", lambda b=body: old.decode_step(b, *limits), lambda b=body: dspk.decode_step(b, limits)
        )
    for name, body in ("a reply", reply), ("a reply with margins", margins):
        yield Contest(
            f"decode {name}", lambda b=body: old.decode_step_reply(b), lambda b=body: dspk.decode_step_reply(b)
        )

    mask, drafted, at = np.ones(REQUESTS, np.int32), np.ones(REQUESTS, bool), len(reply)
    flagged = header._replace(reply_flags=ReplyFlag.SAMPLED)
    sampled = dspk.encode_step_reply(plain._replace(header=flagged, trailer=pp3q.Trailer(mask, ids, q)))
    checks = tokens, drafted, profile.vocab_size, mask
    yield Contest(
        "unpack and validate PP3Q",
        lambda: old_pp3q.validate(*old_pp3q.unpack_q(sampled, at, *shape), *checks),
        lambda: pp3q.validate_trailer(pp3q.decode_trailer(sampled, at, *shape), *checks),
        target=3.0,
    )


def measure(contest: Contest) -> tuple[float, float, float]:
    """The medians of the baseline's CPU time for one call, of ours, and of their ratio. The two take turns."""
    timers = [timeit.Timer(job, timer=time.process_time) for job in (contest.baseline, contest.ours)]
    calls = max(1, round(ROUND_SECONDS * 200 / timers[0].timeit(200)))
    rounds = [[timer.timeit(calls) / calls for timer in timers] for _ in range(ROUNDS)]
    old, new = map(statistics.median, zip(*rounds, strict=True))
    return old, new, statistics.median(theirs / ours for theirs, ours in rounds)


def main() -> int:
    options, missed = baseline_parser(__doc__).parse_args(), False
    print(f"{'':30}{'baseline':>12}{'ours':>12}{'ratio':>8}{'target':>8}")
    for contest in contests(options.baseline, options.pp3q_baseline):
        old, new, ratio = measure(contest)
        missed |= ratio < contest.target
        verdict = "met" if ratio >= contest.target else "MISSED"
        print(f"{contest.name:30}{old * 1e6:9.2f} us{new * 1e6:9.2f} us{ratio:8.2f}{contest.target:8.1f}  {verdict}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
