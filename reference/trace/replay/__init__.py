"""Sends a trace bundle's requests to an OpenAI-style server. `conformance.trace.replay` judges the responses."""
