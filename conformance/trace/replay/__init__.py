"""Judges and measures the responses that `servecheck trace replay` got from a server."""
