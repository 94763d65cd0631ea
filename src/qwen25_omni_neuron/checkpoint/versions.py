"""Which version of transformers is installed, without importing it."""

from importlib.metadata import version

from packaging.version import Version

TRANSFORMERS = Version(version("transformers"))
TRANSFORMERS_5 = TRANSFORMERS.major >= 5
