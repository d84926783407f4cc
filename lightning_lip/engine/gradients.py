"""Telling a new gradient from one that is already adjusted, since two steps can share one."""

import weakref
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_lip.internals import of_torch
from lightning_lip.weights.sharding import local


def _fingerprint(gradient: Tensor) -> Tensor:
    values = local(gradient.detach().to_dense() if gradient.is_sparse else gradient.detach())
    return torch.stack([values.sum(), torch.linalg.vector_norm(values)])


def _note_backward(written: set[int], key: int, _: Tensor) -> None:
    written.add(key)


class Gradients:
    """A gradient is new if it is another tensor, or if anything has written to it since its step ended.

    Where a step had no backward pass, the user may be writing through `.data`, and only the values tell.
    """

    def __init__(self) -> None:
        self._hooks: dict[int, RemovableHandle] = {}  # All of these go by the parameter's identity.
        self._written: set[int] = set()
        self._adjusted: dict[int, weakref.ref[Tensor]] = {}
        self._by_hand: dict[int, Tensor | None] = {}
        self._edit_counts: dict[int, int] = {}

    def watch(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            key = id(parameter)
            if key not in self._hooks and parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                hook = partial(_note_backward, self._written, key)
                self._hooks[key] = parameter.register_post_accumulate_grad_hook(hook)
                if parameter.grad is not None:
                    self._written.add(key)

    def keep_only(self, keys: Iterable[int]) -> None:
        for key in (self._hooks.keys() | self._adjusted.keys()) - set(keys):
            if handle := self._hooks.pop(key, None):
                handle.remove()
            self._written.discard(key)
            self._adjusted.pop(key, None)
            self._by_hand.pop(key, None)
            self._edit_counts.pop(key, None)

    def saw_backward(self, parameters: Sequence[Tensor]) -> bool:
        return not self._written.isdisjoint(map(id, parameters))

    def is_new(self, parameter: Tensor) -> bool:
        key, gradient = id(parameter), parameter.grad
        if key in self._written or key not in self._adjusted or self._adjusted[key]() is not gradient:
            return True
        assert gradient is not None
        if (earlier := self._by_hand.setdefault(key, None)) is not None:
            return not torch.equal(earlier, _fingerprint(gradient))
        return key in self._edit_counts and [self._edit_counts[key]] != of_torch.edit_counts([gradient])

    def note_adjusted(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            key, gradient = id(parameter), parameter.grad
            assert gradient is not None
            self._adjusted[key] = weakref.ref(gradient)
            self._edit_counts.pop(key, None)
            if key in self._written:
                self._written.remove(key)
                self._by_hand.pop(key, None)
            else:
                self._by_hand[key] = None

    def note_step(self, parameters: Sequence[Tensor]) -> None:
        """After it, since some optimizers work in the gradient's memory."""
        gradients = {id(each): gradient for each in parameters if (gradient := each.grad) is not None}
        self._edit_counts.update(zip(gradients, of_torch.edit_counts(list(gradients.values())), strict=True))
        for key in self._by_hand.keys() & gradients.keys():
            self._by_hand[key] = _fingerprint(gradients[key])
