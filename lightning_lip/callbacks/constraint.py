"""What every constraint offers in any loop."""

from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch.utilities import rank_zero_info
from torch import nn
from torch.optim import Optimizer
from typing_extensions import Self, override

from lightning_lip.callbacks.component import Component, unwrapped
from lightning_lip.constraints.constraint import Constraint, Occasion
from lightning_lip.engine import optimizers
from lightning_lip.engine.attachment import Attachment, Loop
from lightning_lip.engine.engine import Engine
from lightning_lip.engine.replicas import FoundReplicas, Replicas
from lightning_lip.internals import of_lightning
from lightning_lip.weights.coverage import Coverage


class AttachableConstraint(Component):
    def __init__(self, constraint: Constraint) -> None:
        super().__init__(constraint.selection)
        self._engine = Engine(constraint)
        self._is_dismissed = False  # After `detach`, a trainer leaves the weights alone until its next run.

    def __repr__(self) -> str:
        return repr(self._engine)

    def attach(self, module: nn.Module, *, process_group: Any = None) -> Self:
        """Constrain the module now, and after each step of any optimizer that holds its weights.

        It stays attached while the module lives, or until `detach`. Lazy layers, and those of an unknown type,
        wait for their first call.

        Args:
            module: The model, or its DDP, Fabric or compiled wrapper.
            process_group: The ranks that hold replicas of it. Needed only where neither DDP nor FSDP2 trains it.
        """
        module = unwrapped(module)
        self._before_attaching(module)
        attachment = self._begin(module, Loop.PLAIN, FoundReplicas(process_group))
        try:
            attachment.review()
        except BaseException:
            self.detach()
            raise
        return self

    @override
    def detach(self) -> None:
        """Stop, and leave no hook behind. The state stays."""
        self._is_dismissed = True
        self._engine.detach()

    def enforce(self) -> None:
        """Measure the weights, and constrain them now. It does nothing to those that hold."""
        attachment = self._engine.attachment
        if attachment is None:
            raise ValueError(f"{type(self).__name__} is attached to no model. Call `attach(model)`, which enforces.")
        attachment.look_for_replicas()
        attachment.review(Occasion.EVALUATION if attachment.loop is Loop.EVALUATION else Occasion.TRAINING)
        attachment.stop_waiting()

    def _begin(self, module: nn.Module, loop: Loop, replicas: Replicas) -> Attachment:
        self._check_model(module)
        attachment = self._engine.attach(module, loop, replicas)
        if loop is not Loop.EVALUATION:
            rank_zero_info(attachment.coverage.describe(type(self).__name__))
        return attachment

    def _check_model(self, module: nn.Module) -> None:
        """Raise if something else on the model would undo the constraint."""

    @override
    def _choose(self, module: nn.Module) -> Coverage:
        return self._engine.constraint.choose(module)

    @override
    def _settings(self) -> dict[str, Any]:
        return self._engine.constraint.settings()

    @override
    def _is_attached(self) -> bool:
        return self._engine.attachment is not None and self._engine.attachment.loop is Loop.PLAIN

    @override
    def _attached_module(self) -> nn.Module | None:
        return self._engine.attachment.module() if self._engine.attachment else None

    @override
    def _attach_for(self, fabric: Fabric, module: nn.Module) -> None:
        self.attach(module)

    @override
    def on_after_optimizer_step(self, strategy: Any, optimizer: Optimizer) -> None:
        super().on_after_optimizer_step(strategy, optimizer)
        if optimizers.own_mode(optimizer) is not None:
            optimizers.announce_stand_in(of_lightning.fabric_stand_in(), optimizer)

    @property
    @override
    def state_key(self) -> str:
        return f"{type(self).__name__}({self._selection})"

    @override
    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint holds of it."""
        return self._engine.state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It may come before or after the model's, and before or after `attach`."""
        self._engine.load_state_dict(state_dict)
