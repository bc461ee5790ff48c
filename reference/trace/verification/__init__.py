"""Checking a bundle against its manifest, and for leaked prompt text."""
