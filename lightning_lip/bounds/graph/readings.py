"""Numbers that `.item()` gives during the recorded pass. They report any use that could steer the model."""

import builtins
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning_lip.bounds.graph import places
from lightning_lip.internals import of_torch

_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor"
_OTHER_OPERATORS = "neg pos abs invert lt le gt ge eq ne"
# Python wants a plain value from each, and what it does with that cannot be seen.
_ESCAPES = {"bool": bool, "float": float, "int": int, "complex": complex, "index": operator.index, "hash": hash}


class Reading:
    """It can be stored, computed with, printed and logged. It is no subclass of `float`, which C would read unseen."""

    def __init__(self, value: Any, origin: str, reads: list[str]) -> None:
        self.value, self.origin, self._reads = value, origin, reads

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
            self._reads.append(self.described_use())
        return self.value

    def derived(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(isinstance(each, (int, float, complex, type(None))) for each in operands):
            return NotImplemented
        return Reading(function(*plain(operands)), self.origin, self._reads)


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
