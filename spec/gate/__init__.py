"""Benchmark gate bundles."""

VERSION = 2
