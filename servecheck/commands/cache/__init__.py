"""`servecheck cache`."""
