"""The suite for DSPK and PP3Q codecs, reached through an adapter process (docs/adapter.md)."""
