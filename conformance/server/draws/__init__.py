"""Tests that a server draws its tokens from the distribution that it reports.

- `expected` works out from a position's logprobs and the request's settings which tokens may be drawn and how often.
- `judge` runs the statistical tests over many draws, and `experiment` sends the requests for them.
- `variety` judges by the number of different replies, which needs no logprobs.
"""
