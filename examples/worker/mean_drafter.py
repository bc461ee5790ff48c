"""A toy drafter for `servecheck worker --drafter mean_drafter:MeanDrafter`."""

import numpy as np

from servecheck.reference.dspk.drafter import Prediction


class MeanDrafter:
    def __init__(self, profile):
        self.head = np.random.default_rng(0).normal(size=(256, profile.row_bytes // 2)).astype(np.float32)

    def absorb(self, row, position):
        return self.head @ (np.frombuffer(row, "<u2").astype("<u4") << 16).view("<f4")  # bf16 to f32

    def predict(self, context, drafted):
        scores = np.mean(context.rows, axis=0) if context.rows else np.zeros(256, np.float32)
        logits = np.roll(scores, drafted[-1] if drafted else context.anchor_token)
        return Prediction(logits, confidence=float(1 / np.exp(logits - logits.max()).sum()))
