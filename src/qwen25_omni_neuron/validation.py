"""Checks of single options, with one wording for all of them."""

import math
import reprlib
import sys
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from qwen25_omni_neuron.errors import InputError


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 60, 60

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print a number of more than 4,300 digits.
        return repr(x) if abs(x) < 10**30 else f"about {'-' * (x < 0)}1e{round(math.log10(abs(x)))}"


def brief(value: Any) -> str:
    """Returns a `repr` that is short enough for a message, however large the value is."""
    return _Brief().repr(value)


def check_choice(name: str, value: Any, choices: Iterable[Any], code: str = "invalid_option") -> None:
    """Refuses a value that is not among `choices`, and lists them."""
    choices = list(choices)
    if getattr(value, "ndim", 0) or value not in choices:  # an array would compare element by element
        message = f"Unknown {name} {brief(value)}. Choose from {', '.join(map(str, choices))}."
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
        problem = f"must be {noun} {span}, not {brief(value)}"
    elif value > sys.float_info.max:
        problem = f"is {brief(value)}, which no float can hold. Give a smaller number"
    else:
        return
    raise InputError(f"{name} {problem}.", code="invalid_option", option=name)
