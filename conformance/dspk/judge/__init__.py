"""What the rules permit of DSPK traffic. The suite, the tap and the audit share these judges, which do no I/O.

Theory of operation

A judge is shown one exchange at a time, a request and its reply or the lack of one, and returns a Finding for each rule
that was broken. It never compares with the reference worker, because the rules permit more than one answer. It keeps
what the other side may have in mind, given all that it has seen, and asks whether any of that explains the reply.

A worker (`worker`) is judged in four steps:

1. Form (`reply`). Is the reply a well-made frame that fits the request? This needs no history, so the rule is certain.
2. Frame status (`session`). The grounds for refusing the request are collected: errors that a rule asks for, and errors
   that are only tolerated. Any of them is a right answer, and OK is right if none is asked for. The last seq is kept as
   a range, since a worker may or may not count a request that it refused.
3. Entries (`slot`). A slot is a set of possible states, each a generation and a range of positions. An entry leads from
   each state to the outcomes that the rules permit. Those that fit the reply are the new set; if none fits, that is a
   finding. Its rule is the likeliest cause: often an earlier request that should have left the slot alone.
4. Draws (`draws`, `reuse`). Sampled tokens are compared with the keyed draw, and tested against q over many replies.

What is not known widens the sets, and is never a finding: a reply that was lost may have been applied or not, and
traffic that starts in mid-session may find a slot in any state. Later replies narrow them again.

A client (`client`) is judged by each request alone (`request`), and against the requests before it and what it had to
make of their replies (`reading`). `ofl` judges what that transport puts around the frames, for both sides.

No finding does not mean that a rule was kept. Each judge lists in `exercised` the rules that the traffic has put to the
test, and only those can pass. Whether a draft depends on the right rows takes a choice of requests, so the suite in
`conformance/dspk` judges that. What a client gets from its engine and hands back is for `conformance/client`.
"""
