"""What the routes' JSON bodies share: fields for the request options, and the check of all the others."""

from typing import Any

from pydantic import Field

from qwen25_omni_neuron.engine.options import OPTIONS


def option_field(option: str, **rules: Any) -> Any:
    """An optional field, described by the help of a request option."""
    return Field(None, description=OPTIONS[option].help, **rules)
