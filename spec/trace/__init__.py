"""Exact prefix traces."""

VERSION = 1
