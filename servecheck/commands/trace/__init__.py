"""`servecheck trace`."""
