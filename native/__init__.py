"""The C core of the expert-cache simulator, and its binding."""
