"""The C parts of `trace prepare` and `trace import`: a byte-level BPE tokenizer, and block ids."""
