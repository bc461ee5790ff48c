"""`servecheck trace`."""

import os

# No trace command does linear algebra, and numpy's idle threads would use CPU time. This must precede its import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
