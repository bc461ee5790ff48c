"""Reference implementations of the contracts, as plain libraries."""
