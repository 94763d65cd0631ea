"""Walks the request types of the `openai` package, and finds the fields that a server drops in silence."""

from collections.abc import Iterable
from functools import cache
from typing import Literal, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

REFUSED = "refused"
_hints = cache(get_type_hints)
_PLAIN = {str: ["f", "g"], bool: [False, True], int: [2, 3], float: [0.25, 0.75], object: [{"title": "f"}]}


class Walk:
    """Sends each field with each of its values, in a request that is otherwise as small as it can be.

    `send` returns `REFUSED`, or what the request did and its warnings. `samples` has values for the fields
    where a guess from the type would be refused, by the end of their paths. `needed` names optional fields
    that their object cannot do without.
    """

    def __init__(self, send, samples, needed=()):
        self.send, self.samples, self.needed = send, samples, ("type", *needed)
        self.effective, self.warned, self.refused, self.silent = set(), set(), set(), set()
        self._seen, self._outcomes = set(), {}

    def run(self, kind, **base):
        """Walks a request's type, or each of a union's. `base` is in every request."""
        for each, _ in _objects(kind):
            least = self._least(each, "") | base
            assert self._outcome(least) == self.send(least), "otherwise every field would seem to matter"
            self._object(each, "", lambda value: value, base)

    def _outcome(self, request):
        if (key := repr(request)) not in self._outcomes:
            self._outcomes[key] = self.send(request)
        return self._outcomes[key]

    def _object(self, kind, path, wrap, base, outer=None):
        """`wrap` puts a value of this type into a request. `outer` is the outcome without it."""
        base = self._least(kind, path) | base
        outcome = self._outcome(wrap(base))
        if outcome == REFUSED or (outer and "ignored" in str(set(outcome[1]) - set(outer[1]))):
            (self.refused if outcome == REFUSED else self.warned).add(path)
            return  # which covers all that is inside
        for name, hint in _hints(kind).items():
            place = f"{path}.{name}".removeprefix(".")
            values = self._values(hint, place)
            if len(values) > (name in base):  # a lone value that is already there only names the type
                self._judge(place, outcome, [self._outcome(wrap(base | {name: each})) for each in values])
            for inner, hold in _objects(hint):
                if (inner, name) not in self._seen:
                    self._seen.add((inner, name))

                    def within(value, name=name, hold=hold):
                        return wrap(base | {name: hold(value)})

                    self._object(inner, place, within, {}, outcome)

    def _judge(self, place, before, outcomes):
        """Of several values, one may be the default and change nothing."""
        if outcomes.count(before) > (len(outcomes) > 1):
            self.silent.add(place)
        for outcome in outcomes:
            if outcome == REFUSED:
                self.refused.add(place)
            elif outcome != before:
                (self.effective if outcome[1] == before[1] else self.warned).add(place)

    def _least(self, kind, path):
        least = {}
        for name, hint in _hints(kind, include_extras=True).items():
            place = f"{path}.{name}".removeprefix(".")
            if get_origin(hint) is Required or f".{place}".endswith(
                tuple(f".{each}" for each in self.needed)
            ):
                hint = _hints(kind)[name]
                objects = (hold(self._least(inner, place)) for inner, hold in _objects(hint))
                least[name] = (self._values(hint, place) or [next(objects)])[0]
        return least

    def _values(self, hint, place):
        """The values to try, apart from objects with fields of their own."""
        for end, values in self.samples.items():
            if f".{place}".endswith(f".{end}"):
                return values
        origin, arguments = get_origin(hint), get_args(hint)
        if origin is Literal:
            return list(arguments)
        if origin is Union:
            return [value for each in arguments for value in self._values(each, place)]
        if origin is dict:
            return [{"title": "f"}]
        if origin:
            return [[value] for value in self._values(arguments[0], place)]
        return _PLAIN.get(hint, [])


def _objects(hint, hold=lambda value: value):
    """Yields each type of object that a field takes, and a function that makes the field's value of one."""
    if is_typeddict(hint):
        yield hint, hold
    elif get_origin(hint) in (Union, list, Iterable):
        for each in get_args(hint):
            yield from _objects(each, hold if get_origin(hint) is Union else lambda value: hold([value]))
