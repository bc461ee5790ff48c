"""Experiments on a drafter as a black box. docs/drafts.md explains the method.

What is sent: a `script` plays a history, from `dead_data`, `routes` or a random `walk`, with ordinary or `loud_rows`.
What is measured: the `distance` between two drafts, and the worker's own `noise`.
What is judged: dead data by `twins`, unread rows by `live_rows`, and routes by `comparison`, each on enough `evidence`.
"""
