"""A worker that injects faults, for the client suite and for `servecheck worker --chaos`.

For each request, `server` prepares a `Response`: the reply that the reference worker would give, and how to send it.
If a fault of the `catalogue` is planned for that request, the fault changes the response first; `corrupt` has the
functions that change a reply's fields. The server then reports what reached the client, so that it can be judged.
"""
