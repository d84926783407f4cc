"""Repairing edits on a device for which the host must not wait, and learning of them later."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_lip import arguments, messages
from lightning_lip.internals import of_torch
from lightning_lip.spectrum import edits
from lightning_lip.spectrum.normalizer import Normalizer
from lightning_lip.weights.batch import WeightBatch
from lightning_lip.weights.weight import Weight

Names = tuple[str, ...]


class DeviceWatch:
    """Only the values show an edit, but the host must decide beforehand whether to iterate, which costs several steps.

    So it iterates where autograd has counted a change, where an edit has hidden from autograd before, and on
    weights that no step measures, such as a target network's, until the flags have first been read.
    """

    def __init__(self, normalizer: Normalizer) -> None:
        self._normalizer = normalizer
        self._edit_counts: dict[Names, list[int]] = {}
        # Counts for each weight, (4, L): repairs, small turns, hidden turns, and turns that were not iterated.
        self._flags: dict[Names, Tensor] = {}
        self._checks: dict[Names, int] = {}
        self._calm: set[str] = set()
        self._restless: set[str] = set()

    def note_step(self, batch: WeightBatch) -> None:
        self._edit_counts[batch.names] = of_torch.edit_counts(batch.tensors())
        self._calm.update(batch.names)

    def check(self, batch: WeightBatch) -> None:
        names, counts = batch.names, of_torch.edit_counts(batch.tensors())
        looks_untouched = self._edit_counts.get(names) == counts
        is_trusted = looks_untouched and self._calm.issuperset(names) and self._restless.isdisjoint(names)
        edited, turned, small = edits.repair_on_device(self._normalizer, batch, iterate=not is_trusted)
        flags = torch.stack([edited, small, turned * looks_untouched, turned * is_trusted])
        if batch.size > len(names):
            flags = torch.stack([flags[:, rows].any(dim=1) for rows in batch.rows], dim=1)
        self._flags[names] = self._flags.get(names, 0) + flags
        self._checks[names] = self._checks.get(names, 0) + looks_untouched
        self._edit_counts[names] = counts

    def take_flagged(self, batches: Sequence[WeightBatch]) -> dict[Weight, int]:
        """Those that were repaired, each with its number of small edits that were more than a rescaling."""
        weights = {weight.name: weight for batch in batches for weight in batch.weights} if self._flags else {}
        flagged, rough = {}, []
        for names in [names for names in self._flags if not weights.keys().isdisjoint(names)]:
            if self._checks.pop(names):
                self._calm.update(names)
            for name, repairs, small, hidden, guessed in zip(names, *self._flags.pop(names).tolist(), strict=True):
                if repairs and name in weights:
                    flagged[weights[name]] = small
                if hidden:
                    self._restless.add(name)
                if guessed:
                    rough.append(name)
        if rough:
            messages.warn(
                f"{arguments.listing(rough)} was edited through `.data`, which only the device can see, so "
                "SpectralNormalization has held it only roughly since the last log. From now on it iterates before "
                "each batch, which is slower. Edit the weight itself under `torch.no_grad()` to avoid both."
            )
        return flagged
