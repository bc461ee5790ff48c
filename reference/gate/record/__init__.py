"""Recording a gate bundle from a running server."""
