"""Talking to an OpenAI-style server.

`client` is the one HTTP client, and `address` says where its requests go. A response is read either as a `reply`, which
times one stream and stops at its first flaw, or as an `answer`, which keeps everything for the server suite to judge.
`blocking` sends `request` values from synchronous code. `discovery` and `caching` find out what a server supports.
"""
