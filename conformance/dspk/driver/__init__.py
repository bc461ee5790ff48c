"""Reaching the worker under test: starting it, connecting to it and learning its limits."""
