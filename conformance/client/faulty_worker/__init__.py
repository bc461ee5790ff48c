"""A worker that misbehaves on cue, for the client suite and for `servecheck worker --chaos`.

The `server` makes a `turn` of each request: the reply that the reference worker would give, and how it would be sent. A
cue names a mischief of the `catalogue`, which changes the turn; `forgery` has the means to change a reply's fields. The
server then reports what reached the client, as an exchange for the judges.
"""
