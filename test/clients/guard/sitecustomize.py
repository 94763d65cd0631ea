"""Lets a client reach the test's server and nothing else.

Python imports this file from PYTHONPATH as it starts, so it also covers imports and child processes.
"""

import os
import sys
from pathlib import Path

SERVER = ("127.0.0.1", int(os.environ["SERVER_PORT"]))
HOME = Path.home()


def refuse_other_addresses(event, arguments):
    if event == "socket.getaddrinfo":
        address = arguments[:2]
    elif event in ("socket.connect", "socket.sendto"):
        address = arguments[1]
    else:
        return
    # A client's own processes talk through sockets in its TMPDIR, which is its home.
    if address == SERVER or (isinstance(address, str) and Path(address).is_relative_to(HOME)):
        return
    with (HOME / "refused").open("a") as refused:  # a client may swallow the error
        print(address, file=refused)
    raise OSError(f"The client tried to reach {address}.")


sys.addaudithook(refuse_other_addresses)
