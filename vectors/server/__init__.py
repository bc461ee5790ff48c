"""The golden vectors of the server contract."""
