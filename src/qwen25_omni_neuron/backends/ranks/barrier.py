"""Where the ranks meet on the host."""

import os


class Barrier:
    """A barrier over pipes, made before the fork. That of `multiprocessing` is slower, and needs /dev/shm."""

    def __init__(self, size: int) -> None:
        self._pipes = [os.pipe() for _ in range(size)]

    def wait(self, rank: int) -> None:
        """Returns once every rank has called it as often as this one."""
        for _, writing in self._pipes:
            os.write(writing, b".")
        awaited = len(self._pipes)
        while awaited:
            awaited -= len(os.read(self._pipes[rank][0], awaited))
