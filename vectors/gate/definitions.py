"""Collects the gate vectors. A bundle is included only if the rules determine its verdict."""

import json
from collections.abc import Iterable
from itertools import chain

from servecheck.vectors.gate import bad_fields, bad_files, bad_host, bad_samples, bad_setup, bad_summaries, good, quirks
from servecheck.vectors.gate.packing import SCHEMAS, base_name, base_texts
from servecheck.vectors.store import Vector


def groups() -> dict[str, Iterable[Vector]]:
    # The bundles that can hang a checker come last, so that waiting for them delays no other case.
    faulty = bad_setup, bad_fields, bad_host, bad_samples, bad_summaries, bad_files
    return {
        "valid": chain(good.valid_vectors(), quirks.valid_vectors()),
        "doubtful": chain(good.doubtful_vectors(), quirks.doubtful_vectors()),
        "invalid": chain(quirks.invalid_vectors(), *(module.vectors() for module in faulty)),
    }


def assets() -> dict[str, bytes]:
    return {f"{base_name(each)}.json": (json.dumps(base_texts(each), indent=0) + "\n").encode() for each in SCHEMAS}
