"""The DSPK and PP3Q suite for workers. There is one test file for each section of the spec.

`driver` reaches the worker, `session` is what a case talks to it with, `judge` checks every reply, `scenarios` and
`drafts` hold what the cases send, and `root_cause` works out which rule is really broken once a case has failed.
"""
