"""Spectral normalization: each weight is target · R / σ₁(R), and the optimizer trains R."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import Any

from torch import nn
from typing_extensions import override

from lightning_lip import arguments
from lightning_lip.constraints.constraint import Constraint, Occasion, Scope, Weights
from lightning_lip.functional.convolution import Size
from lightning_lip.functional.spectral import Estimator
from lightning_lip.saved_state import Setting
from lightning_lip.spectrum import edits
from lightning_lip.spectrum.edit_watch import EditWatch, reads_freely
from lightning_lip.spectrum.normalizer import Normalizer
from lightning_lip.spectrum.ranks import Ranks
from lightning_lip.spectrum.tracker import Tracker, synchronize_
from lightning_lip.weights.batch import in_batches
from lightning_lip.weights.coverage import Coverage, weight_matrices
from lightning_lip.weights.selection import Selection
from lightning_lip.weights.sharding import is_sharded
from lightning_lip.weights.weight import Weight

# Evaluation leaves a weight alone if its σ₁ is as near the target as training keeps it.
_ESTIMATE_TOLERANCE = 0.02
_EXACT_TOLERANCE = 1e-5


def _refuse_unfit(weights: Weights) -> None:
    if narrow := [weight.name for weight in weights if weight.tensor.dtype.itemsize < 4]:
        raise ValueError(
            f"SpectralNormalization needs float32 or float64 weights, but {arguments.listing(narrow)} has "
            "16 bits or fewer, where rescaling at each step would drown the updates in rounding. Use autocast, as "
            "with `precision='bf16-mixed'` or `'16-mixed'`."
        )
    owners: dict[object, str] = {}
    for weight in weights:
        if not (weight.is_lazy or is_sharded(weight.tensor) or weight.tensor.is_meta):
            first = owners.setdefault((weight.tensor.device, weight.tensor.data_ptr()), weight.name)
            if first != weight.name:
                raise ValueError(
                    f"{first!r} and {weight.name!r} are two parameters in the same memory, which would be "
                    "rescaled twice. Tie them as one parameter, with `second.weight = first.weight`."
                )


class Normalization(Constraint):
    name = "SpectralNormalization"
    adjusts_gradients = True

    def __init__(self, selection: Selection, limit: Setting, estimator: Estimator, *, is_cap: bool, conv: str) -> None:
        super().__init__(selection, limit)
        self._is_cap = is_cap
        self.tracker = Tracker(estimator, conv, keeps_sketches=True)
        self._use(Normalizer(self.tracker, limit.value, is_cap))
        # The layer that each estimate is of. None while loaded state waits for its model.
        self._layers: dict[str, weakref.ref[nn.Module]] | None = {}
        self._kernels: list[Weight] = []  # The weights that are measured as convolution operators.
        self._new_sizes: dict[str, Size] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_layers": self._layers and {}, "_kernels": []}

    def _use(self, normalizer: Normalizer) -> None:
        self._normalizer, self._edits = normalizer, EditWatch(normalizer)

    @override
    def choose(self, module: nn.Module) -> Coverage:
        return weight_matrices(module, self.selection)

    @override
    def settings(self) -> dict[str, Any]:
        mode = "cap" if self._is_cap else "normalize"
        return {"target": self.limit.value, "mode": mode, **self.selection.settings(), **self.tracker.settings()}

    @override
    def adopt(self, scope: Scope) -> None:
        super().adopt(scope)
        weights, tracker = scope.weights, self.tracker
        _refuse_unfit(weights)
        self._kernels = tracker.watch(weights)
        tracker.sizes.on_first_sight = self._learn_size
        scope.undo.callback(self._release)
        if self._layers is None:
            tracker.adopt(weights, self.name)
        strangers = scope.ranks.largest([not self._knows(weight) for weight in weights], weights[0].tensor.device)
        self._forget([weight.name for weight in compress(weights, strangers)])
        tracker.keep_only(weight.name for weight in weights)
        self._layers = {weight.name: weight.layer_reference for weight in weights}
        if scope.ranks.are_many:  # DDP has given every rank the first one's weights.
            batches = in_batches(self._tracked(weights))
            synchronize_([self._normalizer.latest(batch)[0] for batch in batches], scope.ranks)
            self._use(Normalizer(tracker, self._normalizer.target, self._normalizer.is_cap))

    def _knows(self, weight: Weight) -> bool:
        """Whether the state under its name is this weight's. Only its values tell whether that still fits."""
        if not (weight.is_ready and self.tracker.fits(weight)):
            return False
        return self._layers is None or self._layers.get(weight.name, lambda: None)() is weight.layer

    def _forget(self, names: Sequence[str]) -> None:
        self.tracker.forget(names)
        self._edits.forget(names)
        for name in names:
            self.tracker.sizes.applied.pop(name, None)

    def _release(self) -> None:
        self.tracker.sizes.release()
        self._kernels, self._new_sizes = [], {}

    def _tracked(self, weights: Sequence[Weight]) -> Weights:
        names = self.tracker.names()
        return tuple([weight for weight in weights if weight.name in names])

    @override
    def before_step(self, weights: Weights) -> None:
        kernels, sizes = self._kernels, self.tracker.sizes
        if kernels and (unseen := [weight.name for weight in weights if not weight.is_ready]):
            raise ValueError(
                f"conv='operator' has no input size for {arguments.listing(unseen)}, which is trained although its "
                "layer is never called. Call the layer itself, as in `layer(x)`, or use conv='reshape' for it."
            )
        batches = self.scope.batches(weights)
        seen = self._normalizer.correct_gradients(batches, self.scope.ranks, sizes.take_seen(kernels))
        self._new_sizes.update(sizes.changes(kernels, seen))

    @override
    @contextmanager
    def updating(self, weights: Weights) -> Iterator[None]:
        normalizer, batches = self._normalizer, self.scope.batches(weights)
        try:
            before = [(batch, normalizer.latest(batch)[0]) for batch in batches if reads_freely(batch)]
            normalizer.restore_raw(batches)
            yield
            normalizer.normalize(batches, self.scope.ranks)
            if jumped := [batch for batch, old in before if edits.has_jumped(old, normalizer.latest(batch)[0])]:
                normalizer.renew(jumped, self.scope.ranks)
            self._follow_sizes(weights)
            self._edits.note_step(batches)
        except BaseException:
            normalizer.recover(self.scope.batches(weights))
            raise

    @override
    def check(self, weights: Weights, occasion: Occasion) -> list[str]:
        tracked, is_training = self._tracked(weights), occasion in (Occasion.BATCH, Occasion.TRAINING)
        batches = self.scope.batches(tracked)
        if occasion is Occasion.BATCH:
            changed = self._edits.check_quickly(batches)
        else:
            breaks = partial(self._off_target, may_lie_below=occasion is Occasion.AVERAGED, ranks=Ranks())
            changed = self._edits.check(batches, None if is_training else breaks)
        self._follow_sizes(tracked)
        if len(tracked) < len(weights):
            fresh = [weight for weight in weights if weight.is_ready and weight.name not in self.tracker]
            if not is_training:
                fresh = self._off_target(fresh, may_lie_below=False, ranks=self.scope.ranks)
            self._normalizer.normalize(in_batches(fresh), self.scope.ranks)
            changed += fresh
        return [weight.name for weight in changed]

    def _off_target(self, weights: Sequence[Weight], *, may_lie_below: bool, ranks: Ranks) -> list[Weight]:
        tolerance = _EXACT_TOLERANCE if self.tracker.estimator.exact else _ESTIMATE_TOLERANCE
        batches = in_batches(weights)
        estimates = self.tracker.fresh().refresh(batches)
        synchronize_(estimates, ranks)
        excesses = {
            weight: divisor - 1
            for batch, estimate in zip(batches, estimates, strict=True)
            for weight, divisor in zip(
                batch.weights, self._normalizer.factors(estimate.sigma).divisors.tolist(), strict=True
            )
        }
        return [w for w in weights if (excesses[w] if may_lie_below else abs(excesses[w])) > tolerance]

    @override
    def follow_limit(self) -> None:
        if (self._normalizer.target, self._normalizer.is_cap) != (self.limit.value, self._is_cap):
            batches = self.scope.batches(self._tracked(self.scope.weights))
            self._edits.check_quickly(batches)  # Under a cap, the new factors depend on the old ones.
            self._normalizer.retarget(batches, self.limit.value, self._is_cap)

    @override
    def limit_copies(self, copies: Sequence[Weight], occasion: Occasion) -> None:
        copies = [copy for copy in copies if copy.is_ready]
        if occasion is Occasion.AVERAGED:
            copies = self._off_target(copies, may_lie_below=True, ranks=Ranks())
        Normalizer(self.tracker.fresh(), self.limit.value, is_cap=True).normalize(in_batches(copies), Ranks())

    def _learn_size(self, name: str) -> None:
        kernels, sizes = [kernel for kernel in self._kernels if kernel.name == name], self.tracker.sizes
        seen = self.scope.ranks.largest(sizes.take_seen(kernels), kernels[0].tensor.device)
        self.tracker.resize(sizes.changes(kernels, seen))
        self.scope.check_before_use(tuple(kernels))

    def _follow_sizes(self, weights: Weights) -> None:
        if self._new_sizes and (resized := [weight for weight in weights if weight.name in self._new_sizes]):
            self._normalizer.restore_raw(in_batches(resized))
            self.tracker.resize({weight.name: self._new_sizes.pop(weight.name) for weight in resized})
            self._edits.forget(weight.name for weight in resized)
            self.scope.batches.cache_clear()
            self._normalizer.normalize(in_batches(resized), self.scope.ranks)

    @override
    def state_dict(self) -> dict[str, Any]:
        applied = {"target": self._normalizer.target, "is_cap": self._normalizer.is_cap}
        return {**super().state_dict(), "applied": applied, "estimates": self.tracker.state_dict()}

    @override
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.tracker.load_state_dict(state["estimates"])
        self._use(Normalizer(self.tracker, **state["applied"]))
        self._layers = None
