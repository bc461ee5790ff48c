"""Benchmark gate bundles."""

VERSION = 3
