"""The monitor's audits: of which module, on what input, and on which rank."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lip import arguments, messages
from lightning_lip.bounds.audit import audit
from lightning_lip.bounds.example import checked_example, first_samples
from lightning_lip.bounds.isolation import untouched
from lightning_lip.bounds.network import Network, has_lazy_layers
from lightning_lip.functional.numerics import seeded_normal
from lightning_lip.spectrum.ranks import Ranks
from lightning_lip.weights.selection import submodule_listing


def _as_tensor(example_input: Sequence[arguments.Count] | Tensor | None) -> Tensor:
    if isinstance(example_input, Tensor) and example_input.is_floating_point():
        return example_input.detach()
    if not isinstance(example_input, (list, tuple)) or not example_input:
        got = f"a tensor of {example_input.dtype}" if isinstance(example_input, Tensor) else repr(example_input)
        raise ValueError(
            "The bounds need `example_input`: a floating-point tensor, or a shape with the batch first, such as "
            f"(1, 3, 32, 32), but got {got}."
        )
    shape = [arguments.count("example_input", side) for side in example_input]
    return seeded_normal(*shape, dtype=torch.float32, device=torch.device("cpu"))


class Auditor:
    def __init__(self, path: str | None, example_input: Sequence[arguments.Count] | Tensor | None) -> None:
        self._path = None if path is None else arguments.text("module", path, "critic")
        self._example = _as_tensor(example_input)
        self._warnings: set[str] = set()

    def settings(self) -> dict[str, Any]:
        return {"module": self._path, "example_input": list(self._example.shape)}

    def network(self, root: nn.Module) -> nn.Module:
        try:
            return root.get_submodule(self._path or "")
        except AttributeError:
            raise ValueError(
                f"LipschitzMonitor's `module` {self._path!r} is no submodule of {type(root).__name__}. "
                f"Choose among {submodule_listing(root)}."
            ) from None

    def try_example(self, root: nn.Module) -> None:
        """Raise now, and not after the first epoch, if the example does not fit."""
        self._warnings.clear()
        network = self.network(root)
        if has_lazy_layers(network):
            return
        inputs = checked_example(network, self._example, p=2)
        try:
            with untouched(network, inputs.device):
                first_samples(Network(network), inputs)
        except ValueError as error:
            raise ValueError(
                f"LipschitzMonitor cannot run {self._path or type(root).__name__}. Its `module` must name a "
                f"submodule whose `forward` takes one tensor. {error}"
            ) from error

    def bounds(self, root: nn.Module, ranks: Ranks) -> tuple[float, float] | None:
        """The lower and the upper bound, computed on rank 0 and sent to the others. None if the audit failed."""
        bounds = None
        if ranks.is_first:
            try:
                with warnings.catch_warnings(record=True) as caught:  # They would come again at each epoch.
                    report = audit(self.network(root), self._example, progress=False)
                for warning in caught:
                    if not str(warning.message).startswith("There is no upper bound"):
                        self._warn(str(warning.message))
                bounds = report.lower_bound, report.upper_bound
                for operation, why in list(report.unbounded.items())[:1]:
                    self._warn(f"The upper bound is infinite, because of {operation}: {why}. `audit` lists all causes.")
            except Exception as error:  # No bound is worth a training run.
                self._warn(f"LipschitzMonitor could not audit the model, and goes on: {error!r}.")
        return ranks.from_first(bounds)

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            messages.warn(message)
