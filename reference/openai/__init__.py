"""Talking to an OpenAI-style server: `client` sends, `events` splits a stream, and `reply` adds its chunks up.

Only `client` loads the HTTP library, which is slow to import.
"""
