"""The entry point of `servecheck` and of `python -m servecheck`."""

import sys

from servecheck.reference.import_path import split_python_path


def main() -> int:
    """Take the user's folders off the import path before anything else is imported, then run the command.

    PYTHONPATH itself is left as it is, so that it still reaches the commands under test.
    """
    _, user_folders = split_python_path()
    sys.path[:] = [entry for entry in sys.path if entry not in user_folders]

    from servecheck import cli

    return cli.main()


if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # `python -m` puts the working folder first.
    sys.exit(main())
