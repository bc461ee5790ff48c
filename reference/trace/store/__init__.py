"""A trace bundle on disk: its files, its rows and its block ids."""
