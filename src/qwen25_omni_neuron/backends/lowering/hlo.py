"""Reads the text form of an HLO module."""

import math
import re
from dataclasses import dataclass

VIEWS = ("reshape", "transpose", "slice")  # operations that compute nothing

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*)$", re.MULTILINE)
_ARRAY = re.compile(r"(\w+)\[([^\]]*)\]")


@dataclass(frozen=True)
class Array:
    """The dtype and shape of one result."""

    dtype: str  # HLO's name, such as bf16
    shape: tuple[int, ...]  # upper bounds, where it is dynamic
    dynamic: bool = False

    @property
    def values(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        """The size in memory."""
        bits = re.search(r"\d+", self.dtype)
        return self.values * (int(bits[0]) // 8 if bits else 1)


@dataclass(frozen=True)
class Instruction:
    """One line of an HLO computation."""

    name: str
    results: tuple[Array, ...]  # several for a tuple
    opcode: str
    operands: tuple[str, ...]
    rest: str  # all that follows the opcode's opening bracket

    def numbers(self, attribute: str) -> list[int]:
        """The numbers in an attribute such as `dimensions={1,0}`."""
        found = re.search(rf"\b{attribute}=\{{([\d,]*)\}}", self.rest)
        return _numbers(found[1]) if found else []

    @property
    def parameter_number(self) -> int:
        """Which parameter this is. Only a `parameter` instruction has one."""
        return int(self.rest.partition(")")[0])


def entry_instructions(text: str) -> dict[str, Instruction]:
    """The main computation by name. Each follows its operands, and the last is the tuple of results."""
    return {
        name: Instruction(name, _arrays(shape), opcode, _operands(rest), rest)
        for name, shape, opcode, rest in _INSTRUCTION.findall(text[text.index("\nENTRY ") :])
    }


def results(instructions: dict[str, Instruction]) -> tuple[Array, ...]:
    """The arrays that the computation returns."""
    return next(reversed(instructions.values())).results


def _arrays(shape: str) -> tuple[Array, ...]:
    return tuple(
        Array(dtype, tuple(_numbers(sizes)), dynamic="<=" in sizes or "?" in sizes)
        for dtype, sizes in _ARRAY.findall(shape)
    )


def _operands(rest: str) -> tuple[str, ...]:
    # Attributes name computations too, as in `to_apply=%add`.
    return tuple(re.findall(r"(?<!=)%([\w.-]+)", rest))


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
