"""The speed of the DSPK and PP3Q codecs at 4 requests, beside any baseline. Exits 1 if a target is missed."""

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
ROUND_SECONDS = 0.01


class Contest(NamedTuple):
    name: str
    baseline: Callable[[], object] | None
    ours: Callable[[], object]
    target: float = 1.0


def contests(old: ModuleType | None, old_pp3q: ModuleType | None) -> Iterator[Contest]:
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
        old and (lambda: (old.decode_step(step, *limits), old.decode_step_reply(reply))),
        lambda: (dspk.decode_step(step, limits), dspk.decode_step_reply(reply)),
    )
    for name, body in ("a STEP", step), ("a full batch", full), ("a sampled STEP", sampled_step):
        yield Contest(
            f"decode {name}",
            old and (lambda b=body: old.decode_step(b, *limits)),
            lambda b=body: dspk.decode_step(b, limits),
        )
    for name, body in ("a reply", reply), ("a reply with margins", margins):
        yield Contest(
            f"decode {name}",
            old and (lambda b=body: old.decode_step_reply(b)),
            lambda b=body: dspk.decode_step_reply(b),
        )

    mask, drafted, at = np.ones(REQUESTS, np.int32), np.ones(REQUESTS, bool), len(reply)
    flagged = header._replace(reply_flags=ReplyFlag.SAMPLED)
    sampled = dspk.encode_step_reply(plain._replace(header=flagged, trailer=pp3q.Trailer(mask, ids, q)))
    checks = tokens, drafted, profile.vocab_size, mask
    yield Contest(
        "unpack and validate PP3Q",
        old_pp3q and (lambda: old_pp3q.validate(*old_pp3q.unpack_q(sampled, at, *shape), *checks)),
        lambda: pp3q.validate_trailer(pp3q.decode_trailer(sampled, at, *shape), *checks),
        target=3.0,
    )


def measure(contest: Contest, rounds: int) -> list[list[float]]:
    """For each round, the CPU time of one call of ours and then of any baseline's."""
    timers = [timeit.Timer(job, timer=time.process_time) for job in (contest.ours, contest.baseline) if job]
    calls = max(1, round(ROUND_SECONDS * 200 / timers[-1].timeit(200)))
    return [[timer.timeit(calls) / calls for timer in timers] for _ in range(rounds)]


def main(arguments=None) -> int:
    parser = baseline_parser(__doc__, required=False)
    parser.add_argument("--rounds", type=int, default=31)
    options, missed = parser.parse_args(arguments), False
    for contest in contests(options.baseline, options.pp3q_baseline):
        rounds = measure(contest, options.rounds)
        micros = [statistics.median(column) * 1e6 for column in zip(*rounds, strict=True)]
        line = f"{contest.name:28}{micros[0]:7.1f} us"
        if contest.baseline:
            ratio = statistics.median(theirs / ours for ours, theirs in rounds)
            missed |= ratio < contest.target
            line += f", baseline {micros[1]:5.1f} us, ratio {ratio:.2f}, target {contest.target:g}"
            line += " MISSED" * (ratio < contest.target)
        print(line)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
