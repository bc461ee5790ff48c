"""The suite for gate checkers: `CMD DIR [BINARY]` on each bundle."""
