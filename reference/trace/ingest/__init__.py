"""Making a bundle from a request log: reading, tokenising and writing."""
