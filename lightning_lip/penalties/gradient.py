"""The gradient penalty, for `LipschitzMixin`."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from lightning_lip import arguments
from lightning_lip.functional.gradient import FORMS, ScoresNotice, checked_reduction, gradient_norms
from lightning_lip.functional.nesting import Part
from lightning_lip.functional.points import PLACES
from lightning_lip.penalties.network import Network, NetworkPenalty
from lightning_lip.penalties.penalty import PenaltyInputs
from lightning_lip.saved_state import Setting


class GradientPenalty(NetworkPenalty):
    """weight · mean (g − target)², or another form, with g the norm of one sample's input gradient.

    It encourages a Lipschitz constant near the sampled points, and bounds nothing.

    Args:
        weight: The factor on the penalty.
        module: The network: the dotted path of a submodule or method, or a callable. By default, the LightningModule.
        form: `"two_sided"`, `"one_sided"`, `"one_sided_squared"` or `"zero_centered"`, as for `gradient_penalty`.
        target: The norm that the penalty pulls towards.
        at: `"interpolates"`, `"real"`, `"fake"` or `"perturbed"`, as for `gradient_penalty`.
        reduce: `"jacobian"`, `"frobenius"`, `"sum"` or `"mean"`; see `lightning_lip.functional.gradient_penalty`.
        output: The position or key of the one part of the network's result that counts.
        every_n_steps: Apply it at the first step and every n-th after that, at n times the weight. In a Trainer, calls
            with no new batch or optimizer step between them are one step. Elsewhere each call is one.
        name: Its name in `only` and in logs. By default `"gradient"`, or `"gradient_<at>"` given `at`.

    Examples:
        >>> r1 = GradientPenalty(5.0, module="critic", form="zero_centered", at="real", every_n_steps=16)
        >>> r1.name
        'gradient_real'
    """

    _notice: ScoresNotice | None = None  # For those that were pickled without one.

    def __init__(
        self,
        weight: float = 10.0,
        *,
        module: Network | None = None,
        form: str = "two_sided",
        target: float = 1.0,
        at: str | None = None,
        reduce: str | None = None,
        output: Part = None,
        every_n_steps: arguments.Count = 1,
        name: str | None = None,
    ) -> None:
        self.form = arguments.one_of("form", form, FORMS)
        self.at = None if at is None else arguments.one_of("at", at, PLACES)
        self.reduce, self._notice = checked_reduction(reduce, self.form)
        self._target = Setting("target", target, arguments.non_negative)
        self._recent_norms: deque[Tensor] = deque(maxlen=16)  # For the monitor's histogram.
        if name is None:
            name = "gradient" if at is None else f"gradient_{self.at}"
        super().__init__(weight, name, every_n_steps, module, output)

    @property
    def target(self) -> float:
        """It may be changed during training."""
        return float(self._target.value)

    @target.setter
    def target(self, value: float) -> None:
        self._target.set(value)

    @override
    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), **{key: getattr(self, key) for key in ("form", "target", "at", "reduce")}}

    @override
    def _evaluate(self, module: nn.Module, inputs: PenaltyInputs, *, is_training: bool) -> Tensor:
        given = inputs.real, inputs.fake, self.at, self.reduce, inputs.args, inputs.kwargs
        norms = gradient_norms(self._network(module), *given, output=self.output, notice=self._notice, owner=module)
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
