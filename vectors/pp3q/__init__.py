"""Golden sampled messages, trailers, proposals and draws."""
