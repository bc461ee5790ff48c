"""The gate vectors.

They hold only bundles on which the rules leave a checker no choice.
"""

import json
from collections.abc import Iterable
from itertools import chain

from servecheck.vectors.gate import (
    bad_fields,
    bad_files,
    bad_host,
    bad_samples,
    bad_setup,
    bad_summaries,
    good,
    real_servers,
)
from servecheck.vectors.gate.packing import SCHEMAS, base_name, base_texts
from servecheck.vectors.store import Vector


def groups() -> dict[str, Iterable[Vector]]:
    # The files that can hang a checker come last, so that they hold up no other case.
    faulty = bad_setup, bad_fields, bad_host, bad_samples, bad_summaries, bad_files
    return {
        "valid": chain(good.valid_vectors(), real_servers.valid_vectors()),
        "doubtful": chain(good.doubtful_vectors(), real_servers.doubtful_vectors()),
        "invalid": chain(real_servers.invalid_vectors(), *(module.vectors() for module in faulty)),
    }


def assets() -> dict[str, bytes]:
    return {f"{base_name(each)}.json": (json.dumps(base_texts(each), indent=0) + "\n").encode() for each in SCHEMAS}
