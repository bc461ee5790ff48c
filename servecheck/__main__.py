import sys

from servecheck.cli import main

sys.exit(main())
