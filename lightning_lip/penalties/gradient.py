"""The gradient penalty, for `LipschitzMixin`."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from lightning_lip import arguments
from lightning_lip.functional.double_backward import refuse_sharded
from lightning_lip.functional.gradient import FORMS, PLACES, REDUCTIONS, gradient_norms
from lightning_lip.penalties.penalty import Penalty, PenaltyInputs
from lightning_lip.saved_state import Setting
from lightning_lip.weights.selection import submodule_listing


class GradientPenalty(Penalty):
    """weight · mean (g − target)², or another form, with g the norm of one sample's input gradient.

    It encourages a Lipschitz constant near the sampled points, and bounds nothing.

    Args:
        weight: The factor on the penalty.
        module: The dotted path of the submodule or method to penalize. By default, the LightningModule.
        form: `"two_sided"`, `"one_sided"`, `"one_sided_squared"` or `"zero_centered"`.
        target: The norm that the penalty pulls towards.
        at: `"interpolates"`, `"real"`, `"fake"` or `"perturbed"`. By default interpolates when there
            is a `fake`, and otherwise real.
        reduce: `"jacobian"`, `"sum"` or `"mean"`; see `lightning_lip.functional.gradient_penalty`.
        every_n_steps: Apply it at the first call and every n-th after that, at n times the weight.
        name: Its name in `only` and in logs. By default `"gradient"`, or `"gradient_<at>"` given `at`.

    Example:
        >>> r1 = GradientPenalty(5.0, module="critic", form="zero_centered", at="real", every_n_steps=16)
        >>> r1.name
        'gradient_real'
    """

    needs_inputs = True

    def __init__(
        self,
        weight: float = 10.0,
        *,
        module: str | None = None,
        form: str = "two_sided",
        target: float = 1.0,
        at: str | None = None,
        reduce: str = "jacobian",
        every_n_steps: arguments.Count = 1,
        name: str | None = None,
    ) -> None:
        self.module = None if module is None else arguments.text("module", module, "critic")
        self.form = arguments.one_of("form", form, FORMS)
        self.at = None if at is None else arguments.one_of("at", at, PLACES)
        self.reduce = arguments.one_of("reduce", reduce, REDUCTIONS)
        self._target = Setting("target", target, arguments.non_negative)
        self._recent_norms: deque[Tensor] = deque(maxlen=16)  # For the monitor's histogram.
        if name is None:
            name = "gradient" if at is None else f"gradient_{self.at}"
        super().__init__(weight, name, every_n_steps)

    @property
    def target(self) -> float:
        """It may be changed during training."""
        return float(self._target.value)

    @target.setter
    def target(self, value: float) -> None:
        self._target.set(value)

    def _network(self, root: nn.Module) -> Callable[..., Tensor]:
        network: Any = root
        for attribute in self.module.split(".") if self.module else []:
            network = getattr(network, attribute, None)
        if not callable(network):
            raise ValueError(
                f"GradientPenalty's `module` {self.module!r} is no submodule or method of {type(root).__name__}. "
                f"Choose among {submodule_listing(root)}."
            )
        return network  # type: ignore[no-any-return]

    @override
    def _settings(self) -> dict[str, Any]:
        return {
            **super()._settings(),
            **{key: getattr(self, key) for key in ("module", "form", "target", "at", "reduce")},
        }

    @override
    def _attach(self, module: nn.Module) -> None:
        refuse_sharded(self._network(module))
        forward = getattr(type(self._network(module)), "forward", None)
        if forward is nn.Module.forward or getattr(forward, "__qualname__", "") == "LightningModule.forward":
            children = [name for name, _ in module.named_children()]
            raise ValueError(
                f"GradientPenalty has no network to call: {self.module or type(module).__name__} defines no "
                f"`forward`. Define it, or set `module` to a path within {arguments.listing(children)}."
            )

    @override
    def _evaluate(self, module: nn.Module, inputs: PenaltyInputs, *, is_training: bool) -> Tensor:
        norms = gradient_norms(
            self._network(module), inputs.real, inputs.fake, self.at, self.reduce, inputs.args, inputs.kwargs
        )
        if is_training:
            self._recent_norms.append(norms.detach())
        return FORMS[self.form](norms, self.target).mean()

    @override
    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "target": self._target.state_dict()}

    @override
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._target.load_state_dict(state["target"])
