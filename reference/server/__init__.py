"""The reference server: an OpenAI-style server around a small transformer with random weights.

Its text means nothing, but depends on every token of the prompt. A request passes through the modules in this order:

- `app` receives it over HTTP, and `requests` checks it and tokenises its prompt with `tokenizer`.
- `engine` makes a `sequence` of each choice, gives it `blocks` of the KV cache, and runs all sequences in one batch.
- `model` computes the logits, and `sampling` draws tokens from them and verifies speculative drafts.
- `text` turns the tokens into text and finds stop strings, and `responses` puts that into JSON.
"""
