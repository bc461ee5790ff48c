"""Sending a bundle's requests to an OpenAI-style server, and measuring the responses."""
