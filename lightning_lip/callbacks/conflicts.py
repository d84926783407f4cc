"""Set-ups in which a constraint could not hold, found before training."""

from collections.abc import Sequence

from lightning.pytorch import LightningModule, Trainer

from lightning_lip import arguments
from lightning_lip.callbacks.selecting import SelectingCallback
from lightning_lip.internals import of_lightning
from lightning_lip.penalties.hooks import penalties_of
from lightning_lip.penalties.mixin import LipschitzMixin
from lightning_lip.penalties.spectral import SpectralPenalty
from lightning_lip.weights.weight import Weight


def _in_both(weights: Sequence[Weight], others: Sequence[Weight]) -> list[str]:
    names = {other.name for other in others}
    return [weight.name for weight in weights if weight.name in names]


def check_other_components(trainer: Trainer, module: LightningModule) -> None:
    """A typo in another callback or a penalty must raise before a constraint has changed any weight."""
    for callback in of_lightning.callbacks(trainer):
        if isinstance(callback, SelectingCallback):
            callback._choose(module)
    if isinstance(module, LipschitzMixin):
        penalties_of(module).attach(module)


def refuse_computed(weights: Sequence[Weight], trainer: Trainer, owner: str) -> None:
    if computed := [weight.name for weight in weights if weight.compute]:
        raise ValueError(
            f"{owner} cannot constrain {arguments.listing(computed)}: a parametrization, such as torch's "
            "`spectral_norm` or `weight_norm`, computes it anew for each forward pass. Remove that (see "
            "`convert_spectral_norm_state_dict`), or list the layer in `exclude`."
        )
    masked = {pair for callback in of_lightning.callbacks(trainer) for pair in of_lightning.tensors_to_prune(callback)}
    if pruned := [weight.name for weight in weights if (weight.layer, weight.attribute) in masked]:
        raise ValueError(
            f"{owner} cannot constrain {arguments.listing(pruned)}: ModelPruning replaces it with a masked "
            "copy. List it in `exclude`, or prune other layers."
        )


def refuse_second_constraint(weights: Sequence[Weight], others: Sequence[Weight], owners: str) -> None:
    if shared := _in_both(weights, others):
        raise ValueError(
            f"{owners} both constrain {arguments.listing(shared)}, and each would undo the other's work. "
            "Separate them with `include` and `exclude`."
        )


def refuse_spectral_penalty(weights: Sequence[Weight], module: LightningModule) -> None:
    if not isinstance(module, LipschitzMixin):
        return
    for penalty in penalties_of(module).by_name.values():
        if isinstance(penalty, SpectralPenalty) and (shared := _in_both(weights, penalty._choose(module))):
            raise ValueError(
                f"SpectralPenalty and SpectralNormalization both act on {arguments.listing(shared)}, and "
                "normalization cancels the penalty's gradient. Keep one, or separate them with `exclude`."
            )


def refuse_shared_memory(weights: Sequence[Weight]) -> None:
    owners: dict[object, str] = {}
    for weight in weights:
        if not weight.is_lazy and weight.shards is None:
            first = owners.setdefault((weight.tensor.device, weight.tensor.data_ptr()), weight.name)
            if first != weight.name:
                raise ValueError(
                    f"{first!r} and {weight.name!r} are two parameters in the same memory, which would be "
                    "rescaled twice. Tie them as one parameter, with `second.weight = first.weight`."
                )
