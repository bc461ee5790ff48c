"""A byte-level BPE tokenizer in C, which `trace prepare` uses where it gives the same tokens as the real one."""
