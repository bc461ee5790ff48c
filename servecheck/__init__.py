"""A specification-first conformance kit for LLM serving."""

import sys

from servecheck.moves import OldNames

__version__ = "0.1.0"

sys.meta_path.append(OldNames())
