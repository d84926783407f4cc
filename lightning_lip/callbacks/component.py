"""What the constraints and the monitor share: a choice of weights, `attach` and `detach`, and Fabric's hooks."""

from abc import ABC, abstractmethod
from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch import Callback
from torch import nn
from torch.optim import Optimizer
from typing_extensions import Self

from lightning_lip.callbacks import format_1
from lightning_lip.class_names import nearest_class
from lightning_lip.internals import of_torch
from lightning_lip.strategies import check_strategy
from lightning_lip.weights.coverage import Coverage
from lightning_lip.weights.selection import Selection

_WRAPPERS = {"DistributedDataParallel", "DataParallel", "_FabricModule"}
_TRAINER_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's own model, so that its names are the same in every loop."""
    if not isinstance(module, nn.Module):
        raise ValueError(f"`attach` takes the model, an `nn.Module`, but got {type(module).__name__}.")
    while nearest_class(module := of_torch.uncompiled(module), _WRAPPERS):
        module = module.module  # type: ignore[assignment]
    return module


def _ignore(*_: Any, **__: Any) -> None:
    pass


class Component(Callback, ABC):
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._has_been_attached = self._is_from_fabric = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_has_been_attached" not in state:
            arguments, saved = format_1.take_apart(state)
            ours: Any = next(cls for cls in type(self).__mro__ if cls.__module__.startswith("lightning_lip."))
            ours.__init__(self, **arguments)
            ours.load_state_dict(self, saved)
        vars(self).update(state)

    @abstractmethod
    def _choose(self, module: nn.Module) -> Coverage:
        """The weights that it acts on."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Its arguments as plain values, for the run's config."""

    @abstractmethod
    def _is_attached(self) -> bool:
        """By `attach` or by Fabric, and not by a trainer."""

    @abstractmethod
    def _attached_module(self) -> nn.Module | None: ...

    @abstractmethod
    def _attach_for(self, fabric: Fabric, module: nn.Module) -> None: ...

    @abstractmethod
    def detach(self) -> None:
        """Stop, and leave no hook behind. The state stays."""

    def __enter__(self) -> Self:
        if not self._is_attached():
            name = type(self).__name__
            raise ValueError(f"{name} is not attached. Write `with {name}(...).attach(model):`.")
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def _before_attaching(self, module: nn.Module) -> None:
        if self._is_attached() and self._attached_module() is not module:
            raise ValueError(
                f"This {type(self).__name__} is already attached to another model. Give each model its own, by "
                f"`{type(self).__name__}(...).attach(model)`, or call `detach()` first."
            )
        self._has_been_attached, self._is_from_fabric = True, False

    def _enter_trainer(self) -> None:
        if self._is_attached():
            raise ValueError(
                f"This {type(self).__name__} is both attached to a model and among a Trainer's callbacks, which "
                "attaches it itself. Call `detach()` first, or leave it out of the callbacks."
            )
        for name in _TRAINER_HOOKS:
            if vars(self).get(name) is _ignore:
                del vars(self)[name]

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """Hugging Face's first hook."""
        name = type(self).__name__
        raise ValueError(f"In Hugging Face's Trainer, wrap it: `callbacks=[TransformersCallback({name}(...))]`.")

    def on_after_setup(self, fabric: Fabric, module: nn.Module) -> None:
        """Fabric's hook. One that the user has attached keeps its own model."""
        check_strategy(fabric, type(self).__name__)
        # A loop may pass `fabric.call` the names of the Trainer's hooks, with arguments of its own.
        inherited = [name for name in _TRAINER_HOOKS if getattr(self, name).__module__.startswith("lightning")]
        vars(self).update(dict.fromkeys(inherited, _ignore))
        if self._is_from_fabric or not self._is_attached():
            self._attach_for(fabric, module)
            self._is_from_fabric = True

    def on_after_optimizer_step(self, strategy: Any, optimizer: Optimizer) -> None:
        """Fabric's hook."""
        if not self._has_been_attached:
            raise ValueError(
                f"Fabric has not shown the model to {type(self).__name__}: only `fabric.setup` does, and "
                f"`fabric.setup_module` does not. Call `{type(self).__name__}(...).attach(model)` yourself."
            )
