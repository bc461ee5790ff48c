"""A toy engine for the `tiny` profile: python client.py URL. It verifies nothing, and takes two drafts a round."""

import sys

import numpy as np

from servecheck.reference.dspk import load_profile
from servecheck.reference.dspk.client import Client, Update

profile = load_profile("tiny")
BF16_ONE = 0x3F80


def hidden_rows(count: int) -> np.ndarray:
    return np.full((count, profile.row_bytes // 2), BF16_ONE, np.uint16)


with Client(sys.argv[1], profile) as client:
    position = 3
    update = Update(slot=0, rows=hidden_rows(position), anchor_token=7, anchor_pos=position, new=True)
    for round_number in range(4):
        (draft,) = client.step([update])
        print(f"position {position}: {draft.status.name}, {draft.window_rows} rows, drafts {draft.tokens}")
        position += 2
        update = Update(slot=0, rows=hidden_rows(2), anchor_token=draft.tokens[1], anchor_pos=position)
        if round_number == 1:
            client.close()  # as if the network had failed: the next step reconnects and sends the window again
