"""Summaries of a bundle, the hit rate of a prefix cache of each size, and exports."""
