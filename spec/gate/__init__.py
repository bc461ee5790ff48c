"""Benchmark gate bundles."""

VERSION = 1
