"""Weight clipping."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_lip import arguments, saved_state
from lightning_lip.callbacks.constraint import Constraint
from lightning_lip.internals import of_torch
from lightning_lip.weights.coverage import Coverage, parameters
from lightning_lip.weights.selection import Patterns
from lightning_lip.weights.sharding import local
from lightning_lip.weights.weight import Weight


@lru_cache(maxsize=16)
def _round_down(value: float, dtype: torch.dtype) -> float:
    """The largest number of this type that does not exceed `value`."""
    nearest = torch.tensor(value, dtype=dtype, device="cpu")
    return (nearest if nearest.item() <= value else nearest.nextafter(torch.zeros_like(nearest))).item()


class WeightClipping(Constraint):
    """Keep every chosen parameter in [-value, value] (Arjovsky et al., 2017).

    An n×m layer then has σ₁ ≤ value · √(nm).

    Args:
        value: The largest absolute value.
        include: Dotted paths or globs of the parameters to clip. By default, all.
        exclude: Dotted paths or globs to leave out.
        biases: Whether to clip the parameters that have "bias" in their name.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[WeightClipping(0.01, include="critic")])
    """

    def __init__(
        self, value: float = 0.01, *, include: Patterns = None, exclude: Patterns = None, biases: bool = True
    ) -> None:
        super().__init__(include, exclude)
        self._value = saved_state.Setting("value", value, arguments.positive)
        self._biases = arguments.flag("biases", biases)

    @property
    def value(self) -> float:
        """It may be changed during training, and holds for all weights from the next batch on."""
        return self._value.value

    @value.setter
    def value(self, value: float) -> None:
        self._value.set(value)
        self._limit_has_changed = True

    @override
    def _choose(self, module: nn.Module) -> Coverage:
        return parameters(module, self._selection, biases=self._biases)

    @override
    def _settings(self) -> dict[str, Any]:
        return {"value": self.value, **self._selection.settings(), "biases": self._biases}

    @torch.no_grad()
    def _count_clipped(self) -> tuple[int, int]:
        """The entries that lie at the limit, and all entries."""
        parts = [local(weight.tensor) for weight in self._shaped_weights()]
        clipped = sum(int((part.abs() >= _round_down(self.value, part.dtype)).sum()) for part in parts)
        return clipped, sum(part.numel() for part in parts)

    @override
    @torch.no_grad()
    def _enforce(self, weights: Sequence[Weight], *, is_evaluating: bool = False) -> list[str]:
        largest = self._run.largest_entries(weights) if is_evaluating else {}
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for weight in weights:
            tensor = local(weight.tensor)
            by_dtype.setdefault(tensor.dtype, []).append(tensor)
        for dtype, tensors in by_dtype.items():
            of_torch.clamp_all_(tensors, _round_down(self.value, dtype))
        return [name for name, entry in largest.items() if entry > self.value]

    @override
    def _limit_copies(self, copies: Sequence[Weight]) -> None:
        self._enforce(copies)

    @override
    @contextmanager
    def _updating(self, weights: tuple[Weight, ...]) -> Iterator[None]:
        try:
            yield
            self._enforce(weights)
        except BaseException:  # Also an interrupt of the line above.
            self._enforce(weights)
            raise

    @override
    def state_dict(self) -> dict[str, Any]:
        return saved_state.stamp(value=self._value.state_dict())

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved_state.check_version(state_dict, "WeightClipping")
        self._value.load_state_dict(state_dict["value"])
