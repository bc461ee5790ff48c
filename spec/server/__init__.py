"""OpenAI-style inference servers."""

VERSION = 1
