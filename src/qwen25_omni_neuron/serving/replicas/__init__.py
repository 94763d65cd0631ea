"""Several engines behind one address, on Ray Serve. Nothing else in the package imports Ray."""

import os

# Ray reads these as it is imported. It would merge requests' lines that look alike, and put a prefix on JSON.
os.environ.setdefault("RAY_DEDUP_LOGS", "0")
os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")
