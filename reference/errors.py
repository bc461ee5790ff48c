"""The errors that a user's mistake raises. The command line prints them without a traceback."""


class ServecheckError(Exception):
    exit_code = 2


class UsageError(ServecheckError):
    """Bad usage, or the job could not run."""


class InputError(ServecheckError, ValueError):
    """A file or message that was to be checked or read is wrong. The text names file, place and cause."""

    exit_code = 1
