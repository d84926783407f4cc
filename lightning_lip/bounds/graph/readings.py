"""Numbers that `.item()` gives during the recorded pass. They report any use that could steer the model."""

import builtins
import gc
import math
import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from lightning_lip.bounds.graph import places
from lightning_lip.internals import of_torch

_MAX_NESTING = 3
_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor"
_OTHER_OPERATORS = "neg pos abs invert lt le gt ge eq ne"
# Python wants a plain value from each, and what it does with that cannot be seen.
_ESCAPES = {"bool": bool, "float": float, "int": int, "complex": complex, "index": operator.index, "hash": hash}


class Ledger:
    """Of one pass: the uses that could steer, and the Readings that are still alive."""

    def __init__(self, reads: list[str]) -> None:
        self.reads, self.is_open = reads, True
        self.alive: WeakValueDictionary[int, Reading] = WeakValueDictionary()

    def close(self) -> None:
        """Puts plain numbers wherever the model has kept Readings, such as in a meter or a list for its logs."""
        self.is_open = False
        swaps = {id(reading): (reading, reading.value) for reading in self.alive.values()}
        for _ in range(_MAX_NESTING):
            swaps = _swap_everywhere(swaps) if swaps else {}


def _swap_everywhere(swaps: dict[int, tuple[Any, Any]]) -> dict[int, tuple[Any, Any]]:
    """By id, an object and its replacement. Returns the same for the tuples that hold any, which cannot change."""
    olds, ours, tuples = tuple(old for old, _ in swaps.values()), set(map(id, swaps.values())), {}
    for holder in gc.get_referrers(*olds):
        if type(holder) is tuple:
            if holder is not olds and id(holder) not in ours:
                tuples[id(holder)] = holder, tuple(swaps.get(id(item), (item, item))[1] for item in holder)
            continue
        slots = holder if isinstance(holder, (list, deque, dict)) else getattr(holder, "__dict__", {})
        for key, item in list(slots.items() if isinstance(slots, Mapping) else enumerate(slots)):
            if id(item) in swaps:
                slots[key] = swaps[id(item)][1]
    return tuples


class Reading:
    """It can be stored, computed with, printed and logged. It is no subclass of `float`, which C would read unseen."""

    def __init__(self, value: Any, origin: str, ledger: Ledger) -> None:
        self.value, self.origin, self._ledger = value, origin, ledger
        ledger.alive[id(self)] = self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)

    def __deepcopy__(self, _: Any) -> "Reading":
        return self

    def __reduce_ex__(self, _: Any) -> Any:
        return type(self.value), (self.escaped(),)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self.value, name)
        self.escaped()
        return attribute

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Lets torch take it in place of a number."""
        return func(*plain(args), **plain(kwargs or {}))

    def described_use(self) -> str:
        use = places.users_line()
        return self.origin if use in self.origin else f"{self.origin}, and {use} uses them"

    def escaped(self) -> Any:
        if not places.is_logging():
            self._ledger.reads.append(self.described_use())
        return self.value

    def derived(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(isinstance(each, (int, float, complex, type(None))) for each in operands):
            return NotImplemented
        value = function(*plain(operands))
        return Reading(value, self.origin, self._ledger) if self._ledger.is_open else value


def readings_in(nested: Any) -> list[Reading]:
    return [leaf for leaf in of_torch.flattened(nested)[0] if type(leaf) is Reading]


def plain(nested: Any) -> Any:
    leaves, structure = of_torch.flattened(nested)
    return of_torch.unflattened([leaf.value if type(leaf) is Reading else leaf for leaf in leaves], structure)


def _define(name: str, function: Callable[..., Any], *, is_reflected: bool = False) -> None:
    def method(self: Reading, *others: Any) -> Any:
        return self.derived(function, *((*others, self) if is_reflected else (self, *others)))

    setattr(Reading, f"__{name}__", method)


for _name in f"{_ARITHMETIC} {_OTHER_OPERATORS}".split():
    _define(_name, getattr(operator, f"__{_name}__"))
for _name in _ARITHMETIC.split():
    _define(f"r{_name}", getattr(operator, f"__{_name}__"), is_reflected=True)
for _function in (round, math.floor, math.ceil, math.trunc):
    _define(_function.__name__, _function)
for _name, _convert in _ESCAPES.items():
    setattr(Reading, f"__{_name}__", lambda self, convert=_convert: convert(self.escaped()))


@contextmanager
def extremes_of_readings() -> Iterator[None]:
    """`max` and `min` would compare Readings, as if the model branched, when it only keeps a peak for its logs."""

    def keeping_readings(extreme: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            values = args[0] if len(args) == 1 and type(args[0]) in (list, tuple) else args
            first = next((value for value in values if type(value) is Reading), None)
            if first is None or kwargs or len(values) < 2:
                return extreme(*args, **kwargs)
            result = first.derived(extreme, *values)
            return extreme(*args) if result is NotImplemented else result

        return call

    originals = builtins.max, builtins.min
    builtins.max, builtins.min = map(keeping_readings, originals)
    try:
        yield
    finally:
        builtins.max, builtins.min = originals
