"""Keeps transformers' remarks about Qwen's own files off the user's terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils import logging


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides transformers' warnings. Qwen's configs draw some, as on `mrope_section`, that nobody can fix."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
