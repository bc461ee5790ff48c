"""Scripts that write generated files of this repository."""
