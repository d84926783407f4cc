"""Wrapping one method of one object, as torch's schedulers wrap `step`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

# Called as around(owner, method, *args, **kwargs).
Around = Callable[..., Any]


class WrappedMethod:
    """Stands in the object's own `__dict__`. It does not keep the object alive, and a copy is the plain method."""

    def __init__(self, owner: Any, name: str, around: Around) -> None:
        inner = vars(owner).get(name)
        functools.update_wrapper(self, inner or getattr(type(owner), name))  # Schedulers mark `step`.
        self._owner, self._name, self._inner = weakref.ref(owner), name, inner
        self._around: Around | None = around
        self._kept: Any = None
        vars(owner)[name] = self

    @classmethod
    def once(cls, owner: Any, name: str, around: Around) -> None:
        """Wrap it for good, unless this `around` already does. Such a wrapper holds its object, as a method does."""
        if getattr(vars(owner).get(name), "_around", None) != around:
            cls(owner, name, around)._kept = owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self._owner()
        method = self._inner or getattr(type(owner), self._name).__get__(owner)
        return self._around(owner, method, *args, **kwargs) if self._around else method(*args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """A scheduler that is made later takes `step` for a bound method."""
        return lambda _, /, *args, **kwargs: self(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner(), self._name)

    def remove(self) -> None:
        """Under a later wrapper, this one only falls silent."""
        self._around = None
        owner = self._owner()
        if owner is not None and vars(owner).get(self._name) is self:
            if self._inner:
                vars(owner)[self._name] = self._inner
            else:
                del vars(owner)[self._name]
