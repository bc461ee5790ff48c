"""DSPK: the wire protocol of a remote speculative drafter."""

VERSION = 3
