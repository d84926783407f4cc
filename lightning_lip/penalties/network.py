"""What the penalties share that run a network of their own choosing."""

from collections.abc import Callable
from typing import Any

from torch import nn
from typing_extensions import override

from lightning_lip import arguments
from lightning_lip.functional.double_backward import refuse_sharded
from lightning_lip.functional.nesting import Part, checked_part
from lightning_lip.penalties.penalty import Penalty
from lightning_lip.weights.selection import submodule_listing

# The string comes first, or LightningCLI would try to import a dotted path.
Network = str | Callable[..., Any]


class NetworkPenalty(Penalty):
    needs_inputs = True
    output: Part = None  # For those that were pickled without one.

    def __init__(
        self, weight: float, name: str, every_n_steps: arguments.Count, module: Network | None, output: Part
    ) -> None:
        super().__init__(weight, name, every_n_steps)
        if not (module is None or callable(module) or (isinstance(module, str) and module.strip())):
            raise ValueError(f"`module` must be a dotted path, such as 'critic', or a callable, but got {module!r}.")
        self.module = str(module) if isinstance(module, str) else module
        self.output = checked_part(output)

    @property
    @override
    def _holds_a_callable(self) -> bool:
        return callable(self.module)

    @property
    def _network_name(self) -> str | None:
        return getattr(self.module, "__name__", type(self.module).__name__) if callable(self.module) else self.module

    def _network(self, root: nn.Module) -> Callable[..., Any]:
        if callable(self.module):
            return self.module
        network: Any = root
        for attribute in self.module.split(".") if self.module else []:
            network = getattr(network, attribute, None)
        if not callable(network):
            raise ValueError(
                f"{type(self).__name__}'s `module` {self.module!r} is no submodule or method of {type(root).__name__}. "
                f"Choose among {submodule_listing(root)}."
            )
        return network  # type: ignore[no-any-return]

    @override
    def _settings(self) -> dict[str, Any]:
        part = {} if self.output is None else {"output": self.output}
        return {**super()._settings(), "module": self._network_name, **part}

    @override
    def _attach(self, module: nn.Module) -> None:
        refuse_sharded(self._network(module))
        forward = getattr(type(self._network(module)), "forward", None)
        if forward is nn.Module.forward or getattr(forward, "__qualname__", "") == "LightningModule.forward":
            children = [name for name, _ in module.named_children()]
            raise ValueError(
                f"{type(self).__name__} has no network to call: {self._network_name or type(module).__name__} defines "
                f"no `forward`. Define it, or set `module` to a path within {arguments.listing(children)}."
            )
