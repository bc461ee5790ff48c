"""Golden vectors for exact prefix traces."""
