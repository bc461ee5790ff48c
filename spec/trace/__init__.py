"""Exact prefix traces."""

VERSION = 2
