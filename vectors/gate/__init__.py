"""The gate vectors. Each is a valid base bundle, plus edits that add one fault or one harmless change."""
