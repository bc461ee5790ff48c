"""Golden vectors: their definitions, and the files of every spec version."""
