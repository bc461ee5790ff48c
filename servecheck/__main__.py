import sys

if not sys.flags.safe_path:
    # `python -m` puts the working folder first, where a user's random.py or pytest.py would stand in for the real one.
    del sys.path[0]

from servecheck.cli import main

sys.exit(main())
