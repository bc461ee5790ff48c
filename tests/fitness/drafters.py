"""Deployments of one transformer: correct ones that round differently, and ones that compute something else."""

import random
from functools import partial

import numpy as np

from servecheck.reference.dspk.worker.transformer import TransformerDrafter, bf16


def reading(change, **options):
    """`change(row, position)` gives the row and the position that the model gets."""

    class Drafter(TransformerDrafter):
        def absorb(self, row, position):
            return super().absorb(*change(bytes(row), position))

    return partial(Drafter, **options)


def predicting(change, **options):
    """`change(prediction, context, drafted)` gives the prediction that is used."""

    class Drafter(TransformerDrafter):
        def predict(self, context, drafted):
            return change(super().predict(context, drafted), context, drafted)

    return partial(Drafter, **options)


def scaled(factor):
    return predicting(lambda made, *_: made._replace(logits=made.logits * np.float32(factor)))


def unsure(when):
    """A confidence that is a little too low, where `when(context, drafted)` holds."""
    return predicting(lambda made, *given: made._replace(confidence=made.confidence * (0.9 if when(*given) else 1)))


def _with_noise(made, *_):
    return made._replace(logits=made.logits + np.float32([random.gauss(0, 0.6) for _ in made.logits]))


def _cut_off(made, *_):
    return made._replace(logits=np.where(made.logits < np.sort(made.logits)[-24], -np.inf, made.logits))


Trusted = TransformerDrafter
CORRECT = {
    "the same": Trusted,
    "rounds alike in every batch": partial(Trusted, follows_batch=False),
    "never rounds twice alike": partial(Trusted, jitter=True),
    "rounds its confidence": predicting(
        lambda made, *_: made._replace(confidence=float(bf16(np.float32(made.confidence))))
    ),
}
FAULTY = {
    "other weights": (partial(Trusted, seed=1), "throughout"),
    "swapped taps": (
        reading(lambda row, at: (row[len(row) // 3 :] + row[: len(row) // 3], at), jitter=True),
        "throughout",
    ),
    "positions in bfloat16": (reading(lambda row, at: (row, float(bf16(np.float32(at))))), "only past position"),
    "positions in 16 bits": (reading(lambda row, at: (row, at % 65536)), "only past position 65536"),
    "full windows": (unsure(lambda context, _: len(context.rows) == 16), "only in confidence, only in full windows"),
    "last position": (unsure(lambda _, drafted: len(drafted) == 4), "only from draft position 4 on"),
    "one draft in 12": (unsure(lambda context, _: context.anchor_token % 12 == 5), "only in confidence"),
    "scores 8% larger": (scaled(1.08), "only in margin"),
    "noise of its own": (predicting(_with_noise), "only in margin"),
}
FAULTY_WHEN_SAMPLED = {
    "a temperature of 0.73": (scaled(0.7 / 0.73), "only in q"),
    "a cut-off tail": (predicting(_cut_off), "only in q"),
    "other weights": FAULTY["other weights"],
}
