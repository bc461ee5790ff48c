"""Experiments that hold a server against itself: one prompt must get one answer by every route.

A **route** is a way to an answer: cold and alone, after a cache hit, among other requests, or token by token. The cold
and lone answer is the **baseline** for the others.

- `history` describes an experiment as a list of calls, without its words. `forms` writes prompts for an endpoint.
- `trial` plays a history once with fresh words, and fetches the baselines. `distance` compares two answers.
- `noise` measures how far the server's own rounding moves an answer.
- `agreement` repeats a suspicious history until chance is ruled out, and `diagnosis` shrinks and describes it.
- `coin_toss` and `reading` test what must not matter and what must, and `machine` generates histories.

docs/server-noise.md explains the method.
"""
