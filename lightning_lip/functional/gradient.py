"""The gradient penalty: where it is taken, and its forms."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lip import arguments
from lightning_lip.functional.double_backward import twice_differentiable
from lightning_lip.functional.jacobian import jacobian_norms
from lightning_lip.functional.precision import is_casting, without_autocast

FORMS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "two_sided": lambda norm, target: (norm - target).square(),
    "one_sided": lambda norm, target: (norm - target).relu(),
    "one_sided_squared": lambda norm, target: (norm - target).relu().square(),
    "zero_centered": lambda norm, target: norm.square(),
}
REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "jacobian": lambda outputs: outputs,
    "sum": lambda outputs: outputs.sum(dim=1, keepdim=True),
    "mean": lambda outputs: outputs.mean(dim=1, keepdim=True),
}
PLACES = ("interpolates", "real", "fake", "perturbed")


def _checked_samples(name: str, samples: Tensor | None, at: str) -> Tensor:
    if not isinstance(samples, Tensor):
        raise ValueError(f"A gradient penalty at {at!r} needs `{name}` as a tensor, but got {type(samples).__name__}.")
    if not samples.is_floating_point():
        raise ValueError(
            f"A gradient penalty needs floating-point inputs, but `{name}` is {samples.dtype}. For token ids, "
            "override `penalty_inputs(batch)` to return their embeddings, and set `module` to the part of "
            "the network that takes them."
        )
    if samples.ndim == 0 or samples.numel() == 0:
        raise ValueError(f"`{name}` must hold samples along axis 0, but has shape {tuple(samples.shape)}.")
    return samples.detach()


def _points(real: Tensor | None, fake: Tensor | None, at: str) -> Tensor:
    if at == "fake":
        return _checked_samples("fake", fake, at)
    real = _checked_samples("real", real, at)
    if at == "real":
        return real
    if at == "perturbed":  # DRAGAN (Kodali et al., 2017)
        other = real + 0.5 * real.std(correction=0) * torch.rand_like(real)
    else:
        other = _checked_samples("fake", fake, at)
        if other.shape != real.shape:
            raise ValueError(
                "Interpolation needs `real` and `fake` of one shape, but got "
                f"{tuple(real.shape)} and {tuple(other.shape)}. Make as many fakes as the batch has samples."
            )
    # Ranks are often seeded alike. Each then takes its own part of one draw, as one process would on the whole batch.
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    share = torch.rand(ranks, len(real), *[1] * (real.ndim - 1), dtype=real.dtype, device=real.device)[rank]
    return share * real + (1 - share) * other


def _usable(value: Any, widen: bool) -> Any:
    """The same input, in a form that autograd can record."""
    if isinstance(value, Tensor):
        if widen and value.dtype == torch.float16:
            return value.float()
        return value.clone() if value.is_inference() else value
    if type(value) in (list, tuple):
        return type(value)(_usable(item, widen) for item in value)
    if type(value) is dict:
        return {key: _usable(item, widen) for key, item in value.items()}
    return value


def _per_sample(outputs: object, batch: int) -> Tensor:
    if not isinstance(outputs, Tensor):
        raise ValueError(
            f"A gradient penalty needs a network that returns one tensor, but it returned "
            f"{type(outputs).__name__}. Point it at a submodule or method that returns the scores alone."
        )
    if batch > 1 and outputs.shape[:1] != (batch,):
        raise ValueError(
            f"The network must return one output for each of the {batch} samples on axis 0, but returned "
            f"shape {tuple(outputs.shape)}."
        )
    return outputs.reshape(batch, -1)


def gradient_penalty(
    fn: Callable[..., Tensor],
    real: Tensor | None,
    fake: Tensor | None = None,
    *,
    form: str = "two_sided",
    target: float = 1.0,
    at: str | None = None,
    reduce: str = "jacobian",
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Tensor:
    """The mean penalty on g, the norm of each sample's input gradient. No gradient reaches the inputs.

    Args:
        fn: The network, called as `fn(points, *args, **kwargs)`.
        real: Samples along axis 0.
        fake: Generated samples. Interpolation needs them in the shape of `real`.
        form: `"two_sided"`, (g − target)²; `"one_sided"`, max(0, g − target); `"one_sided_squared"`;
            or `"zero_centered"`, g².
        target: The norm that the penalty pulls towards.
        at: `"interpolates"`, `"real"`, `"fake"` or `"perturbed"`. By default interpolates when there
            is a `fake`, and otherwise real. Random points come from torch's global generator.
        reduce: Where a sample has several outputs, `"jacobian"` makes g σ₁ of its Jacobian, which is an
            estimate past 32 outputs. `"sum"` and `"mean"` reduce the outputs first, as patch critics do.
        args: Further inputs, such as class labels. They are not interpolated.
        kwargs: The same, by name.

    Example:
        >>> gradient_penalty(lambda x: 3 * x[:, 0], torch.randn(8, 2), torch.randn(8, 2)).item()
        4.0
    """
    arguments.one_of("form", form, FORMS)
    arguments.one_of("reduce", reduce, REDUCTIONS)
    target = arguments.non_negative("target", target)
    return FORMS[form](gradient_norms(fn, real, fake, at, reduce, args, kwargs), target).mean()


def gradient_norms(
    fn: Callable[..., Tensor],
    real: Tensor | None,
    fake: Tensor | None,
    at: str | None,
    reduce: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
) -> Tensor:
    """g for each sample, with the arguments of `gradient_penalty`."""
    if at is None:
        at = "real" if fake is None else "interpolates"
    if not isinstance(args, (tuple, list)):
        raise ValueError(f"`args` must be a tuple, such as `(labels,)`, but got {type(args).__name__}.")
    points = _points(real, fake, arguments.one_of("at", at, PLACES))
    norms: Tensor = _norms_at(fn, points, reduce, args, dict(kwargs or {}))
    return norms


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _norms_at(
    fn: Callable[..., Tensor], points: Tensor, reduce: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor:
    is_training = torch.is_grad_enabled()
    device = points.device
    # No loss scale protects this gradient, so float16 autocast would flush small values to zero.
    widen = is_casting(device.type) and torch.get_autocast_dtype(device.type) == torch.float16
    with twice_differentiable(fn), without_autocast(device) if widen else nullcontext():
        points, args, kwargs = _usable((points, args, kwargs), widen)
        points = points.requires_grad_()
        # The copy lets a network start with an in-place operation.
        outputs = REDUCTIONS[reduce](_per_sample(fn(points.clone(), *args, **kwargs), len(points)))
        norms = jacobian_norms(outputs, points, create_graph=is_training)
    # The last bias has no effect on the norms. Adding an empty sum gives it the gradient that DDP awaits.
    return norms + outputs[:0].sum()
