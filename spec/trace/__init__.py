"""Exact prefix traces."""

VERSION = 3
