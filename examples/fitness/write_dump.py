"""Writes a dump for `servecheck parity --trusted FILE`: python write_dump.py FILE.

The reference transformer stands in for an engine's own drafter. In an engine, collect the same values wherever it
calls its drafter.
"""

import sys
from collections import defaultdict

import numpy as np

from servecheck.reference.dspk import load_profile
from servecheck.reference.dspk.drafter import Context
from servecheck.reference.dspk.worker.transformer import TransformerDrafter

REQUESTS, ROUNDS = 20, 10
profile = load_profile("tiny")
drafter, source = TransformerDrafter(profile), np.random.default_rng(0)


def greedy_draft(window, anchor_token, anchor_pos):
    """The tokens, confidences and margins for the rows that end just before anchor_pos."""
    absorbed = [drafter.absorb(row.tobytes(), at) for at, row in enumerate(window, anchor_pos - len(window))]
    context, tokens, confidences, margins = Context(absorbed, anchor_token, anchor_pos), [], [], []
    for _ in range(profile.num_spec):
        logits, confidence, ids = drafter.predict(context, tuple(tokens))
        second, best = np.sort(logits)[-2:]
        tokens.append(int(ids[logits.argmax()]))
        confidences.append(confidence)
        margins.append(best - second)
    return {"draft_ids": tokens, "confidence": confidences, "margin": margins}


rows, columns = [], defaultdict(list)
for _ in range(REQUESTS):
    # A request's rows are stored once. The windows of its drafts are overlapping slices of them.
    request_start, anchor_pos = len(rows), int(source.integers(profile.max_model_len - 1000))
    for _ in range(ROUNDS):
        accepted = int(source.integers(1, profile.num_spec + 2))
        hidden_states = source.standard_normal((accepted, profile.row_bytes // 2), np.float32)
        rows.extend((hidden_states.view(np.uint32) >> 16).astype(np.uint16))  # the bits of bfloat16 values
        anchor_pos += accepted
        first_row, anchor_token = (
            max(request_start, len(rows) - profile.window),
            int(source.integers(profile.vocab_size)),
        )
        inputs = {
            "first_row": first_row,
            "window_rows": len(rows) - first_row,
            "anchor_pos": anchor_pos,
            "anchor_token": anchor_token,
        }
        for name, value in (inputs | greedy_draft(rows[first_row:], anchor_token, anchor_pos)).items():
            columns[name].append(value)

np.savez(sys.argv[1], rows=rows, **columns)
