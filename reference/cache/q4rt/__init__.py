"""Reading and writing Q4RT files."""
