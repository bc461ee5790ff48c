"""Checks DSPK traffic against the rules. The suite, the tap and the audit share these judges, which do no I/O.

Theory of operation

A judge is shown one exchange at a time, a request and its reply or the lack of one, and returns a Finding for each rule
that was broken. It never compares with the reference worker, because the rules permit more than one answer. It keeps
every state that the other side may be in, given all that it has seen, and asks whether any of them explains the reply.

A worker (`worker`) is judged in four steps:

1. Form (`reply`). Is the reply a well-formed frame that fits the request? This needs no history, so its rule is sure.
2. Frame status (`session`). The reasons for refusing the request are collected: errors that a rule asks for, and errors
   that are only tolerated. Any of them is a right answer, and OK is right if none is asked for. The last seq is kept as
   a range, since a worker may or may not count a request that it refused.
3. Entries (`slot`). A slot is a set of possible states, each a generation and a range of positions. An entry leads from
   each state to the outcomes that the rules permit. Those that fit the reply are the new set; if none fits, that is a
   finding. Its rule is the likeliest cause: often an earlier request that should have left the slot unchanged.
4. Draws (`draws`, `reuse`). Sampled tokens are compared with the keyed draw, and tested against q over many replies.

What is not known widens the sets, and is never a finding: a request whose reply was lost may have been applied or not,
and traffic that starts in mid-session may find a slot in any state. Later replies narrow the sets again.

A client (`client`) is judged by each request alone (`request`), and against its earlier requests and the replies
to them (`reading`). `ofl` checks the envelopes that this transport puts around the frames, for both sides.

No finding does not mean that a rule was kept. Each judge lists in `exercised` the rules that the traffic has put to the
test, and only those can pass. Testing whether a draft depends on the right rows takes specially chosen requests, so the
suite in `conformance/dspk` does that. `conformance/client` tests what a client hands back to its engine.
"""
