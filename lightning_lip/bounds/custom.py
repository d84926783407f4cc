"""Rules that users add, for their own modules and operations."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_lip.bounds.signal import NoBoundError
from lightning_lip.modules.group_sort import GroupSort

UserRule = Callable[[Any, float], float]

_registered: OrderedDict[int, tuple[type[nn.Module] | str, UserRule]] = OrderedDict()
# These are computed from parts that have no bound, or a looser one.
_BUILT_IN: dict[type[nn.Module] | str, UserRule] = dict.fromkeys(
    (nn.Softsign, nn.Softshrink, nn.Tanhshrink, GroupSort), lambda *_: 1.0
)

# The name of a step that stands for a whole module.
MARKER = "lightning_lip.module_output"


def register_rule(subject: type[nn.Module] | Any, rule: UserRule) -> RemovableHandle:
    """Tell `audit` the Lipschitz constant of a kind of module, or of an operation. The rule is trusted.

    Args:
        subject: A module class, whose subclasses it does not cover, or an operation of `torch.ops`.
        rule: Called as `rule(module, p)`, or for an operation as `rule(arguments, p)`, with the constant
            arguments by name. It returns the constant of the map from all tensor inputs, taken as one
            vector, to each output, or `math.inf` if there is none.

    Returns:
        A handle whose `remove()` takes the rule out again. It is also a context manager.

    Examples:
        >>> import torch
        >>> from lightning_lip import audit
        >>> class OntoBall(nn.Module):
        ...     def forward(self, x):
        ...         return x / x.norm(dim=1, keepdim=True).clamp_min(1)
        >>> with register_rule(OntoBall, lambda module, p: 1.0 if p == 2 else float("inf")):
        ...     round(audit(OntoBall(), torch.zeros(1, 4)).upper_bound, 6)
        1.0
    """
    is_class = isinstance(subject, type) and issubclass(subject, nn.Module)
    is_operation = hasattr(subject, "overloads") or hasattr(subject, "overloadpacket")
    if not (is_class or is_operation) or not callable(rule):
        raise ValueError(
            "`register_rule` takes a module class or an operation such as `torch.ops.aten.exp`, and a function "
            f"`rule(subject, p)`, but got {subject!r} and {rule!r}."
        )
    handle = RemovableHandle(_registered)
    _registered[handle.id] = subject if is_class else operation_name(subject), rule
    return handle


def operation_name(operation: Any) -> str:
    """Such as "aten.add", for any of its overloads."""
    return str(getattr(operation, "overloadpacket", operation))


def user_rules() -> dict[type[nn.Module] | str, UserRule]:
    return {**_BUILT_IN, **dict(_registered.values())}


def constant_by(rule: UserRule, subject: Any, p: float) -> float:
    constant = rule(subject, p)
    if not isinstance(constant, (int, float, Tensor)) or not constant >= 0:
        raise ValueError(
            f"A rule must return a number of at least 0, or `math.inf`, but {rule!r} returned {constant!r}."
        )
    if constant == float("inf"):
        raise NoBoundError("its registered rule gives no bound")
    return float(constant)
