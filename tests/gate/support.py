import tempfile
from pathlib import Path

from servecheck.reference.gate import check_bundle
from servecheck.vectors import store
from servecheck.vectors.gate.builder import BundleBuilder
from servecheck.vectors.gate.packing import base_texts, pack
from servecheck.vectors.gate.unpack import GROUPS, unpack_vector
from tests.support import ROOT

FINCH = ROOT / "examples" / "gate" / "finch.json"
VECTORS = {group: store.load("gate", group) for group in GROUPS}


def make_bundle(root, *edits, **shape):
    """The directory of a valid bundle, after the edits."""
    return unpack_vector(pack(*edits, **shape), root, base_texts(shape.get("schema", BundleBuilder.schema)))[0]


def check_vector(vector, **options):
    with tempfile.TemporaryDirectory() as root:
        return check_bundle(*unpack_vector(vector.input, Path(root)), **options)


def rules_of(checked):
    return {fault.rule for fault in checked.faults}
