"""The checks on a gate bundle, with one file for each group of rules."""
