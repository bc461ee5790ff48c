"""A specification-first conformance kit for LLM serving."""

__version__ = "0.2.0"
