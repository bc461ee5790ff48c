"""Whether a worker is fit to deploy: `servecheck bench` and `servecheck parity`. docs/fitness.md explains the methods.

Both talk to a worker over a `timed_connection`, and send it the traffic of a simulated `engine`. `bench` compares the
round-trip times with a deadline, and in a `soak` checks that the drafts do not decay.

`parity` collects `compared_drafts`, from a worker and another one (`episodes`), a capture (`replay`) or a `draft_dump`.
`differences` measures how far apart they are, next to each worker's own rounding noise. `evidence` decides whether
that is more than noise, and in which `regions` of the traffic.
"""
