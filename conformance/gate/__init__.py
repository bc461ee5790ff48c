"""The suite for gate checkers. It runs `CMD DIR [BINARY]` on bundles whose right verdict is known."""
