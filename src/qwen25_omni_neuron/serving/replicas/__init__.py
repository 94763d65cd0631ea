"""Several engines behind one address, on Ray Serve. Nothing else in the package imports Ray."""

import os

# Ray reads these as it is imported. It would merge requests' lines that look alike, and put a prefix on JSON.
os.environ.setdefault("RAY_DEDUP_LOGS", "0")
os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")


def isolate_local_ray() -> None:
    """Keeps a Ray that this process starts on loopback, and behind a token. Call it before importing Ray."""
    # Despite its name, the first holds on Linux too. It also stops the probe for the host's own address.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_MODE="token")
