"""Ending with a model, without keeping it alive."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from torch import nn


def when_all_are_freed(layers: Iterable[nn.Module], end: Callable[[], None], undo: ExitStack) -> None:
    """The attached module alone would not do: it may be a container that was made only for `attach`."""
    by_identity = {id(layer): layer for layer in layers}
    alive = set(by_identity)

    def forget(key: int) -> None:
        alive.discard(key)
        if not alive:
            end()

    for key, layer in by_identity.items():
        finalizer = weakref.finalize(layer, forget, key)
        finalizer.atexit = False
        undo.callback(finalizer.detach)
