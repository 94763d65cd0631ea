"""From a recording of any length to its transcript, for the Python API, the command and the server."""
