"""Gate bundles, each a base and the edits that make one fault or one harmless change."""
