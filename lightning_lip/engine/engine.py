"""One constraint and its state, in any training loop."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from lightning_lip import arguments, messages, saved_state
from lightning_lip.constraints.constraint import Constraint, Occasion
from lightning_lip.engine import optimizers, steps
from lightning_lip.engine.attachment import Attachment, Loop
from lightning_lip.engine.replicas import Replicas
from lightning_lip.engine.stepping import Stepping


class Engine:
    """Owns a constraint. While attached, it keeps the constraint true of a model. A copy is detached."""

    def __init__(self, constraint: Constraint) -> None:
        self.constraint = constraint
        self.stepping: Stepping | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.constraint,)

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self.constraint.settings().items())
        names = [weight.name for weight in self.constraint.scope.weights]
        return f"{self.constraint.name}({settings})" + (f" on {arguments.listing(names)}" if names else "")

    @property
    def attachment(self) -> Attachment | None:
        return self.stepping.attachment if self.stepping else None

    def attach(self, module: nn.Module, loop: Loop, replicas: Replicas) -> Attachment:
        """Raise if the constraint cannot hold. It changes no weight before the first check."""
        self.detach()
        attachment = Attachment(self.constraint, module, loop, replicas, on_end=self.detach)
        self.stepping = Stepping(attachment)
        try:
            attachment.adopt(module)
        except BaseException:
            self.detach()
            raise
        optimizers.add(self.stepping)
        return attachment

    def detach(self) -> None:
        stepping, self.stepping = self.stepping, None
        if stepping:
            steps.close_abandoned()
            optimizers.remove(stepping)
            stepping.attachment.close()

    @contextmanager
    def visiting(self, module: nn.Module) -> Iterator[Attachment]:
        """The running attachment, or else one for evaluation that ends with the block."""
        if self.attachment:
            yield self.attachment
            return
        try:
            yield self.attach(module, Loop.EVALUATION, Replicas())
        finally:
            self.detach()

    @contextmanager
    def only_warning(self, before: str) -> Iterator[None]:
        """For where an error would lose the trained weights."""
        try:
            yield
        except ValueError as error:
            messages.warn(f"{self.constraint.name} could not check the weights before {before}: {error}")

    def set_limit(self, value: Any) -> None:
        """In a plain loop it holds at once. An adapter waits for the batch's end, when no graph is live."""
        self.constraint.set_limit(value)
        if self.attachment and self.attachment.loop is Loop.PLAIN:
            self.attachment.check(Occasion.BATCH)

    def state_dict(self) -> dict[str, Any]:
        steps.close_abandoned()
        return saved_state.stamp(**self.constraint.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """It constrains nothing, since the model's own state may yet be loaded."""
        saved_state.check_version(state, self.constraint.name)
        steps.close_abandoned()
        self.constraint.load_state_dict(state)
        if self.attachment:
            self.attachment.adopt_again()
