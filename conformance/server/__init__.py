"""The suite for OpenAI-style servers. It needs no reference model: it compares a server's answers with each other.

A case gets a `ServerSession` (session.py) from the `server` fixture, and sends requests through it. `judge.py` checks
every answer of every case by itself. `evidence.py` turns answers into what a report shows of a failure.
"""
