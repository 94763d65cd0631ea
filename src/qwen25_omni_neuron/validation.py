"""Checks of single options, with one wording for all of them."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from qwen25_omni_neuron.errors import InputError


def check_choice(name: str, value: Any, choices: Iterable[Any], code: str = "invalid_option") -> None:
    """Refuses a value that is not among `choices`, and lists them."""
    choices = list(choices)
    if value not in choices:
        message = f"Unknown {name} {value!r}. Choose from {', '.join(map(str, choices))}."
        raise InputError(message, code=code, option=name)


def check_whole(name: str, value: Any, least: float, most: float = math.inf) -> None:
    """Refuses anything but a whole number from `least` to `most`."""
    _check_range(name, value, Integral, "a whole number", least, most)


def check_number(name: str, value: Any, least: float, most: float = math.inf) -> None:
    """Refuses anything but a finite number from `least` to `most`."""
    _check_range(name, value, Real, "a number", least, most)


def _check_range(name: str, value: Any, kind: Any, noun: str, least: float, most: float) -> None:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not (is_number and least <= value <= most and value != math.inf):
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be {noun} {span}, not {value!r}.", code="invalid_option", option=name)
