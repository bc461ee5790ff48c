from tests.fitness.support import clock, command, serve, small

__all__ = ["clock", "command", "serve", "small"]
