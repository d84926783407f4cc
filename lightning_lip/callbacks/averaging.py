"""Lightning's weight averaging, which validates on a copy of the model and ends a fit with that copy's weights."""

from collections.abc import Iterator, Sequence

from lightning.pytorch import Trainer
from torch.optim.swa_utils import AveragedModel

from lightning_lip.internals import of_lightning
from lightning_lip.lineage import nearest_class
from lightning_lip.weights.weight import Weight, all_weights

_AVERAGING_CALLBACKS = {"WeightAveraging", "StochasticWeightAveraging"}


def last_averager(trainer: Trainer) -> int | None:
    """Its place among the Trainer's callbacks."""
    callbacks = enumerate(of_lightning.callbacks(trainer))
    return max((place for place, callback in callbacks if nearest_class(callback, _AVERAGING_CALLBACKS)), default=None)


def averages(trainer: Trainer) -> Iterator[AveragedModel]:
    for callback in of_lightning.callbacks(trainer):
        yield from (value for value in vars(callback).values() if isinstance(value, AveragedModel))


def copies_in(average: AveragedModel, weights: Sequence[Weight]) -> list[tuple[Weight, Weight]]:
    """Each weight that the average holds, with its copy there."""
    copies = {copy.name: copy for copy in all_weights(average.module)}
    pairs = [(weight, copies[weight.name]) for weight in weights if weight.name in copies]
    for weight, copy in pairs:
        copy.input_sizes = weight.input_sizes
    return pairs
