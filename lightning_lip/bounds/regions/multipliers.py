"""The 2-norm bound of a system with activations, by the S-procedure with one multiplier for each neuron.

Each tensor's move is a factor times one vector w, with ‖w‖ ≤ the input's move. An activation with slopes m ± r turns
a move v = Vw into m·v + r·e, where |e| ≤ |v| in each entry. For a diagonal D ≻ VVᴴ and U = D^(−1/2)·V, that gives
wᴴ(I − UᴴU)w + eᴴD⁻¹e ≤ ‖w‖², whose left side is the square of the next w. Any such D gives a true bound, and the
best ones give that of LipSDP (Fazlyab et al., 2019). A Cholesky factor in float64 proves that a D is one.
"""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_lip.bounds.regions.descent import descend
from lightning_lip.bounds.regions.matrices import Matrices
from lightning_lip.bounds.regions.system import System

# D stays this far above VVᴴ, so that rounding is not blown up by more than its inverse.
_LEAST_SLACK = 1e-6
_JITTER, _ROUNDING = 1e-13, 1e-8
# The largest eigenvalue has kinks, so the descent follows ever sharper Schatten norms.
_SHARPNESS = (4, 16, 64, 512)
_STEPS = 30
# This close to the norm of a linear piece, there is nothing left to gain.
_NEAR_FLOOR = 1e-3

# For each activation, (apart, neurons + 1): the logarithms of D's diagonal up to a factor, and of its slack.
Settings = list[Tensor]


def _gram(factor: Tensor) -> Tensor:
    return factor.mH @ factor if factor.shape[-2] >= factor.shape[-1] else factor @ factor.mH


def _log_norm(values: Tensor, order: float) -> Tensor:
    top = values.detach().max().clamp_min(1e-200)
    return (top * (values / top).clamp_min(1e-3).norm(order)).log()  # type: ignore[no-any-return]


def _change_of_variable(scaled: Tensor) -> Callable[[Tensor], Tensor]:
    """Takes a factor of w to one of (I − UᴴU)^(1/2)·w. It raises unless that matrix is positive definite."""
    upper = torch.linalg.cholesky(torch.eye(scaled.shape[-1], dtype=scaled.dtype) - scaled.mH @ scaled).mH
    return partial(torch.linalg.solve_triangular, upper, upper=True, left=False)


def _narrowed(factors: dict[int, Tensor]) -> dict[int, Tensor]:
    """With no more columns than rows, and an ellipsoid that holds the old one."""
    joint = torch.cat(list(factors.values()), dim=-2)
    if joint.shape[-1] > joint.shape[-2]:
        gram = joint @ joint.mH
        diagonal = gram.diagonal(dim1=-2, dim2=-1).real.detach()
        jitter = _JITTER * joint.shape[-2] * diagonal + 1e-30 * diagonal.max() + 1e-200
        joint = torch.linalg.cholesky(gram + torch.diag_embed(jitter))
    return dict(zip(factors, joint.split([each.shape[-2] for each in factors.values()], dim=-2), strict=True))


class Tuner:
    def __init__(self, system: System, matrices: Matrices) -> None:
        self._ports, self._links = system.ports, matrices.by_frequency
        self._feeds = [system.fed_by(index) for index in range(len(system.inputs))]
        # Outside a zero-padded image, the slope is 0.
        outside = () if matrices.layout.wraps else (0.0,)
        self._slopes = [
            (min(port.low, *outside, port.high), max(port.high, *outside, port.low)) for port in system.ports
        ]
        self._activations = [index for index, (low, high) in enumerate(self._slopes) if low < high]

    def _walk(self, slopes: list[tuple[float, float]], diagonal: Callable[[int, Tensor], Tensor]) -> Tensor:
        """The eigenvalues of the output's ellipsoid. `diagonal` gives D, as (apart, 1, neurons)."""
        factors = {later: self._links[0, later] for later in self._feeds[0]}
        for index, (low, high) in enumerate(slopes):
            move = factors.pop(index)
            noise = move.real.new_zeros(*move.shape[:-2], 0)
            if low < high:
                roots = diagonal(index, move).sqrt()
                into_next_w = _change_of_variable(move / roots[..., None])
                factors = {later: into_next_w(factor) for later, factor in factors.items()}
                move, noise = into_next_w(move), roots * (high - low) / 2
            width, feeds = move.shape[-1] + noise.shape[-1], self._feeds[index + 1]
            factors = {later: F.pad(factor, (0, width - factor.shape[-1])) for later, factor in factors.items()}
            for later, link in ((later, self._links[index + 1, later]) for later in feeds):
                parts = (low + high) / 2 * (link @ move), link[..., : noise.shape[-1]] * noise[..., None, :]
                factors[later] = factors.get(later, 0) + torch.cat(parts, dim=-1)
            factors = factors if index == len(slopes) - 1 else _narrowed(factors)
        values: Tensor = torch.linalg.eigvalsh(_gram(factors[len(slopes)]))
        return values

    def _eigenvalues(self, settings: Settings) -> Tensor:
        own = dict(zip(self._activations, settings, strict=True))

        def diagonal(index: int, move: Tensor) -> Tensor:
            shape, slack = own[index][:, None, :-1].exp(), own[index][:, None, -1:].exp()
            values: Tensor = torch.linalg.eigvalsh(_gram(move / shape.sqrt()[..., None]))
            return shape * values.amax(dim=(1, 2), keepdim=True).clamp_min(1e-100) * (1 + _LEAST_SLACK + slack)

        return self._walk(self._slopes, diagonal)

    def _bound(self, settings: Settings) -> float:
        try:
            bound = float(self._eigenvalues(settings).max().sqrt()) * (1 + _ROUNDING * len(self._activations))
        except RuntimeError:  # A factorization has failed.
            return math.inf
        return bound if bound >= 0 else math.inf

    def _floor(self) -> float:
        """No bound can be below the norms of the linear maps in which all slopes are at one end."""
        ends = ([(slopes[end],) * 2 for slopes in self._slopes] for end in (0, 1))
        return max(float(self._walk(each, lambda _, move: move).max().sqrt()) for each in ends)

    def _lengths(self, links: Iterator[Tensor], axis: int) -> Tensor:
        squares = sum(link.abs().square().sum(dim=(1, axis)) for link in links)
        assert isinstance(squares, Tensor)
        return (squares + 1e-12 * squares.max() + 1e-200).sqrt()

    def _starts(self) -> Iterator[Settings]:
        """The multipliers that cancel a skip, ECLipsE-Fast's, and those that balance each neuron's two sides."""
        into = [
            self._lengths((link for (_, to), link in self._links.items() if to == i), -1) for i in self._activations
        ]
        out_of = [self._lengths((self._links[i + 1, to] for to in self._feeds[i + 1]), -2) for i in self._activations]

        def settings(shapes: list[Tensor], slack: float) -> Settings:
            return [F.pad(shape.log(), (0, 1), value=math.log(slack)) for shape in shapes]

        if len(self._ports) == 1 and (0, 1) in self._links:
            yield self._cancelling()
        yield settings([torch.ones_like(each) for each in into], 1.0)
        yield settings([a / b for a, b in zip(into, out_of, strict=True)], 1.0)

    def _cancelling(self) -> Settings:
        """For y = Hx + G·φ(Wx) as in SLL and CPL blocks, the D with (low + high)·G·D = −2·H·Wᴴ, column by column."""
        skip, into, out_of = self._links[0, 1], self._links[0, 0], self._links[1, 1]
        wanted, low_and_high = skip @ into.mH, sum(self._slopes[0])
        shape = 2 * self._lengths(iter([wanted]), -2) / self._lengths(iter([out_of]), -2) / (abs(low_and_high) or 1)
        top = torch.linalg.eigvalsh(_gram(into / shape.sqrt()[:, None, :, None])).amax(dim=(1, 2))
        return [torch.cat([shape, (1 / top[:, None] - 1).clamp(_LEAST_SLACK, 1 / _LEAST_SLACK)], dim=1).log()]

    def constant(self, ceiling: float, seconds: float) -> float:
        """`ceiling` is a constant that is known already."""
        deadline, floor = time.monotonic() + seconds, self._floor()
        if not self._activations:
            return floor * (1 + _ROUNDING)
        if ceiling <= floor * (1 + 1e-6):
            return math.inf
        tried = []
        for settings in self._starts():
            tried.append((self._bound(settings), settings))
            if tried[-1][0] <= floor * (1 + _NEAR_FLOOR):
                break
        best, settings = min(tried, key=lambda found: found[0])
        for sharpness in _SHARPNESS:
            if min(best, ceiling) <= floor * (1 + _NEAR_FLOOR) or time.monotonic() >= deadline:
                break

            def loss(settings: Settings, sharpness: float = sharpness) -> Tensor:
                return _log_norm(self._eigenvalues(settings), sharpness)

            share = (deadline - time.monotonic()) / (len(_SHARPNESS) - _SHARPNESS.index(sharpness))
            settings = descend(loss, settings, _STEPS, time.monotonic() + share)
            best = min(best, self._bound(settings))
        return best
