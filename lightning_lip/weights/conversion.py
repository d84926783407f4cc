"""Moving weights from torch's `spectral_norm` to a plain model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lip import arguments
from lightning_lip.functional.numerics import working_dtype
from lightning_lip.weights.layers import TRANSPOSED
from lightning_lip.weights.weight import all_weights


def _layouts(name: str) -> list[tuple[str, str, str]]:
    """The keys of the raw weight, u and v under each of torch's two APIs."""
    layer, dot, attribute = name.rpartition(".")
    chain = f"{layer}{dot}parametrizations.{attribute}"
    return [
        (f"{chain}.original", f"{chain}.0._u", f"{chain}.0._v"),
        (f"{name}_orig", f"{name}_u", f"{name}_v"),
    ]


def _effective(name: str, raw: Tensor, u: Tensor, v: Tensor, axis: int) -> Tensor:
    dtype = working_dtype(raw.dtype)
    matrix = raw.transpose(0, axis).flatten(1).to(dtype)
    if matrix.shape != (len(u), len(v)):
        raise ValueError(
            f"{name!r} was normalized along another axis than torch's default `dim={axis}`. Load it into the "
            "model that saved it, and remove the normalization there."
        )
    return (raw / (u.to(dtype) @ matrix @ v.to(dtype))).to(raw.dtype)


@torch.no_grad()
def convert_spectral_norm_state_dict(
    state_dict: Mapping[str, Any], module: nn.Module, *, raw: bool = False
) -> dict[str, Any]:
    """Convert weights saved under either of torch's `spectral_norm` APIs, for the same model without it.

    Args:
        state_dict: A state dict, or a Lightning checkpoint. It is not changed.
        module: The plain model. It tells which layers are transposed convolutions, and is not changed.
        raw: By default the result computes what the old model did in eval mode. With True it holds the
            unnormalized weights instead, from which `SpectralNormalization` trains on at the same
            effective learning rate.

    Returns:
        A state dict for `module.load_state_dict`.

    Example:
        >>> old, plain = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2)).eval(), nn.Linear(3, 2)
        >>> plain.load_state_dict(convert_spectral_norm_state_dict(old.state_dict(), plain))
        <All keys matched successfully>
        >>> torch.allclose(plain.weight, old.weight)
        True
    """
    if isinstance(state_dict.get("state_dict"), Mapping):
        state_dict = state_dict["state_dict"]
    converted = dict(state_dict)
    for weight in all_weights(module):
        for name in weight.aliases:
            for keys in _layouts(name):
                if all(key in converted for key in keys):
                    if weight.compute:
                        raise ValueError(f"`module` must be the plain model, but {name!r} is still parametrized.")
                    original, u, v = (converted.pop(key) for key in keys)
                    axis = int(isinstance(weight.layer, TRANSPOSED))
                    converted[name] = original if raw else _effective(name, original, u, v, axis)
                    if chained := [key for key in converted if key.startswith(keys[0].removesuffix("original"))]:
                        raise ValueError(f"{name!r} has a further parametrization: {arguments.listing(chained)}.")
    expected = module.state_dict()
    if left := [key for key in converted if key.endswith((".original", "_orig")) and key not in expected]:
        raise ValueError(
            f"{arguments.listing(left)} is no spectrally normalized weight of `module`, whose entries are "
            f"{arguments.listing(expected)}. Pass the same model, built without `spectral_norm`."
        )
    if converted.keys() == state_dict.keys():
        raise ValueError("The state dict holds no weight under torch's `spectral_norm`. Load it as it is.")
    return converted
