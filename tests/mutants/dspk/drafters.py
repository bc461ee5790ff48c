"""Legal drafters that are unlike the default one."""

import random
import time
from functools import partial

import numpy as np

from servecheck.reference.dspk.drafter import HashDrafter, Prediction
from servecheck.reference.dspk.worker.transformer import TransformerDrafter
from tests.mutants.dspk import tamper

Transformer = TransformerDrafter
ExactTransformer = partial(Transformer, seed=1, follows_batch=False)
JitteryTransformer = partial(Transformer, seed=2, jitter=True)
DeafJitteryTransformer = partial(TransformerDrafter, gain=0, jitter=True)
SharpTransformer = partial(Transformer, seed=3, sharpness=8, gain=2)  # rounding now and then moves a draft far
FaintTransformer = partial(Transformer, seed=4, sharpness=0.1, gain=0.25)  # a row moves it no more than rounding


class Slow(HashDrafter):
    def predict(self, context, drafted):
        if not drafted and tamper.sometimes(0.001):
            time.sleep(0.4)
        return super().predict(context, drafted)


class Constant(HashDrafter):
    def predict(self, context, drafted):
        return Prediction(np.arange(32, dtype=np.float32), 0.5)


class Zeros(HashDrafter):
    def predict(self, context, drafted):
        return Prediction(np.array([0, *[-np.inf] * 31], np.float32), 0.0)


class Certain(HashDrafter):
    def predict(self, context, drafted):
        return Prediction(np.array([*[-np.inf] * 31, 0], np.float32), 1.0)


class Noisy(HashDrafter):
    """Rounds as a GPU does: by how many rows arrived together with each row, and with the draft."""

    def begin_step(self, batch):
        self.batch = batch

    def absorb(self, row, position):
        return super().absorb(row, position), self.batch.rows

    def predict(self, context, drafted):
        digests, shapes = zip(*context.rows, strict=True) if context.rows else ((), ())
        logits, confidence, ids = self.exact(context._replace(rows=digests), drafted)
        noise = self.noise(hash((shapes, self.batch.rows, len(drafted))))
        logits = logits + np.array([noise.uniform(-0.06, 0.06) for _ in logits], np.float32)
        return Prediction(logits, min(max(confidence + noise.uniform(-0.0045, 0.0045), 0), 1), ids)

    exact = HashDrafter.predict
    noise = random.Random


class Jittery(Noisy):
    """Never rounds the same way twice."""

    def noise(self, shape):
        return random


class Smooth(Noisy):
    """Like attention: one row moves the draft a little, and that is often rounded away."""

    def exact(self, context, drafted):
        vectors = [np.frombuffer(digest, np.uint8) / 255 for digest in context.rows]
        mean = np.mean(vectors, axis=0) if vectors else np.zeros(32)
        logits = np.round(np.roll(mean, context.anchor_token + sum(drafted)) * 8) / 2
        return Prediction(logits.astype(np.float32), round(float(mean[0]) * 16) / 16, None)


class SaturatedTransformer(TransformerDrafter):
    """Its confidence is always 1, so a row shows in margins, and seldom in a draft without them."""

    def predict(self, context, drafted):
        return super().predict(context, drafted)._replace(confidence=1.0)


class TiedTransformer(TransformerDrafter):
    """Two tokens are tied at the last position whatever the window, and the batch decides between them."""

    def predict(self, context, drafted):
        made = super().predict(context, drafted)
        if len(drafted) < self._profile.num_spec - 1:
            return made
        logits = np.float32([1, 1 + 1e-3 * (self._batch.rows in (2, 3, 5)), *[0] * 30])
        return made._replace(logits=logits, ids=np.arange(32, dtype=np.int32))


class FadingTransformer(TransformerDrafter):
    """Reads every row, but each half as strongly as the next, so that the effect of old ones rounds away."""

    def predict(self, context, drafted):
        rows = [row * np.float32(0.5**age) for age, row in enumerate(reversed(context.rows))]
        return super().predict(context._replace(rows=rows[::-1]), drafted)
