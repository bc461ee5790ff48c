"""Whether a worker is fit to deploy. docs/fitness.md explains the methods.

Both checks reach a worker over a `line`, which times and judges each exchange, and send it an `engine`'s traffic.
`bench` holds the times against a deadline. For parity, `trials` gets drafts for the same requests from two workers,
or `replay` from a worker and a capture; `rounding` measures each difference against the workers' own noise, and
`parity` says whether, and in which of the `regions` of the traffic, the differences are beyond it.
"""
