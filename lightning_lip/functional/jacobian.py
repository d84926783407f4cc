"""The norm of each sample's Jacobian, from a forward pass that autograd has recorded."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_lip.functional.numerics import kept_normal, magnitude, unit, working_dtype
from lightning_lip.functional.precision import full_precision, without_autocast

# Up to this many outputs a sample, the Jacobian is built whole, at one backward pass for each.
# Past it, Lanczos steps of two passes each keep the cost the same, and the norm is an estimate.
MAX_EXACT_OUTPUTS = 32

# Gives a multiple of Jv for each sample: (batch, inputs) to (batch, outputs).
Push = Callable[[Tensor], Tensor]


def _pull_back(outputs: Tensor, inputs: Tensor, directions: Tensor, create_graph: bool = False) -> Tensor:
    """Jᵀd for each sample: (batch, outputs) to (batch, inputs)."""
    gradient = None
    if outputs.requires_grad:
        (gradient,) = torch.autograd.grad(
            outputs, inputs, directions, retain_graph=True, create_graph=create_graph, allow_unused=True
        )
    if gradient is None:
        raise ValueError(
            "The network's output does not depend on its input through autograd, so it has no input "
            "gradient. Remove any `detach()` or `no_grad()` between the two."
        )
    return gradient.reshape(len(inputs), -1).to(working_dtype(gradient.dtype))


def _push_by_double_backward(outputs: Tensor, inputs: Tensor) -> Push:
    """Jᵀd is linear in d, so its own gradient with respect to d multiplies by J."""
    placeholder = torch.zeros_like(outputs, requires_grad=True)
    transposed = _pull_back(outputs, inputs, placeholder, create_graph=True)
    return lambda v: torch.autograd.grad(transposed, placeholder, v, retain_graph=True)[0]


def _krylov_basis(outputs: Tensor, inputs: Tensor, push: Push) -> Tensor:
    """Orthonormal rows (batch, steps, outputs) whose span nearly holds each top left singular vector."""
    dtype = working_dtype(outputs.dtype)
    start = kept_normal(outputs.shape[1], dtype=dtype, device=outputs.device)
    basis = unit(start)[0].expand(len(outputs), 1, -1)
    for _ in range(MAX_EXACT_OUTPUTS // 2 - 1):
        pulled = unit(_pull_back(outputs, inputs, basis[:, -1]))[0]
        row = unit(push(pulled)[:, None].to(dtype))[0]
        with full_precision(row.device):
            for _ in range(2):
                row, remainder = unit(row - (row @ basis.mT) @ basis)
        # A row that the second pass still shrinks is rounding noise: the Jacobian's rank is used up.
        basis = torch.cat([basis, row * (remainder > 0.5)], dim=1)
    return basis


def _top_eigenvector(gram: Tensor) -> Tensor:
    """(batch, 1, side), of any length. It is as close as that of `eigh`, which would wait for the host.

    Each squaring doubles the relative gap below the top eigenvalue. One for each bit of the type, and a few more,
    resolve any gap that the type can hold.
    """
    eps = torch.finfo(gram.dtype).eps
    gram.diagonal(dim1=1, dim2=2).add_(eps)  # A matrix of zeros then has a vector too.
    for _ in range(math.ceil(-math.log2(eps) / 4) + 1):
        gram = gram / torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True)
        for _ in range(4):  # With more, float32 would underflow.
            gram = torch.bmm(gram, gram.mT)
    strongest_row = gram.diagonal(dim1=1, dim2=2).argmax(dim=1)
    return gram.take_along_dim(strongest_row.view(-1, 1, 1), dim=1)


def _most_sensitive_direction(outputs: Tensor, inputs: Tensor, push: Push | None) -> Tensor:
    """The top left singular vector of each sample's Jacobian, (batch, outputs)."""
    batch, width = outputs.shape
    if width <= MAX_EXACT_OUTPUTS:
        identity = torch.eye(width, dtype=working_dtype(outputs.dtype), device=outputs.device)
        basis = identity.expand(batch, -1, -1)
    else:
        basis = _krylov_basis(outputs, inputs, push or _push_by_double_backward(outputs, inputs))
    rows = torch.stack([_pull_back(outputs, inputs, direction) for direction in basis.unbind(1)], dim=1)
    rows /= magnitude(rows)
    with full_precision(rows.device):
        mix = _top_eigenvector((rows @ rows.mT).nan_to_num_(0.0, 0.0, 0.0))
        return unit(mix.to(basis.dtype) @ basis)[0][:, 0]


def jacobian_norms(outputs: Tensor, inputs: Tensor, *, create_graph: bool, push: Push | None = None) -> Tensor:
    """σ₁ of each sample's Jacobian, (batch,), for `outputs` (batch, values) computed from `inputs`.

    σ₁ is ‖Jᵀu‖ at the top singular vector u, and so is its gradient with u held fixed. Only that
    last product is therefore recorded. `push` serves only to search for u, and so may be approximate.
    """
    with without_autocast(inputs.device):
        is_scalar = outputs.shape[1] == 1
        direction = torch.ones_like(outputs) if is_scalar else _most_sensitive_direction(outputs, inputs, push)
        # Unlike a square root of squares, this norm has a finite gradient at 0.
        norms: Tensor = torch.linalg.vector_norm(_pull_back(outputs, inputs, direction, create_graph), dim=1)
    return norms
