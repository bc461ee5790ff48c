"""Judging the traffic between someone else's client and worker, live or from a capture.

`relay` forwards the bytes. `splitting` cuts each direction into messages, and `pairing` matches requests with replies
to form exchanges. `recorder` passes those to the capture file, to `audit`, which checks the rules, and to `statistics`.
It does so on `background` threads. `rows` checks the hidden states, `timings` holds round-trip times, and `dump` reads
frames for `servecheck decode`.
"""
