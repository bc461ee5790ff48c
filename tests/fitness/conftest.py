from tests.fitness.support import command, serve, small

__all__ = ["command", "serve", "small"]
