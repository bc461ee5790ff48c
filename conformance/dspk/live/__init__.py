"""Traffic that others make, on its way to the judges.

`relay` passes the bytes on, `splitting` finds the messages in them and `pairing` makes exchanges of those. `capture`
stores exchanges, `audit` has them judged, `statistics` counts them with their `timings`, and `dump` reads loose frames
from a file.
"""
