"""The reference checker for gate bundles, the folders of evidence that a serving benchmark leaves behind."""

from servecheck.reference.gate.checker import CheckedBundle, check_bundle

__all__ = ["CheckedBundle", "check_bundle"]
