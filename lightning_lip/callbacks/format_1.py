"""Callbacks that format 1 pickled whole, as among saved hyperparameters, and which are built anew from their parts."""

import sys
from dataclasses import asdict
from types import ModuleType
from typing import Any, NamedTuple

from lightning_lip import saved_state
from lightning_lip.reporting.auditing import Auditor
from lightning_lip.spectrum import normalizer
from lightning_lip.weights import input_sizes


class _Discarded:
    def __init__(self, *_: object) -> None:
        pass

    def __call__(self, *_: object) -> None:
        """As a hook on a layer."""


# Where those pickles look for classes that have since moved, or that held nothing worth keeping.
for _module, _name, _class in (
    ("lightning_lip.callbacks.attachment", "Attachment", _Discarded),
    ("lightning_lip.callbacks.fingerprints", "Fingerprints", _Discarded),
    ("lightning_lip.callbacks.auditing", "Auditor", Auditor),
    (input_sizes.__name__, "_Hook", _Discarded),
    (normalizer.__name__, "_Factors", _Discarded),
):
    setattr(sys.modules.setdefault(_module, ModuleType(_module)), _name, _class)


class Parts(NamedTuple):
    arguments: dict[str, Any]
    state: dict[str, Any]


def _normalization(old: dict[str, Any]) -> Parts:
    tracker, last, target = old.pop("_tracker"), old.pop("_normalizer"), old.pop("_target").state_dict()
    arguments = {"target": target["configured"], "mode": "cap" if old.pop("_is_cap") else "normalize"}
    applied = {"target": last.target, "is_cap": last.is_cap}
    state = saved_state.stamp(target=target, applied=applied, **tracker.state_dict())
    return Parts({**arguments, **tracker.settings()}, state)


def _clipping(old: dict[str, Any]) -> Parts:
    value = old.pop("_value").state_dict()
    return Parts({"value": value["configured"], "biases": old.pop("_biases")}, saved_state.stamp(value=value))


def _monitor(old: dict[str, Any]) -> Parts:
    arguments = {name: old.pop(f"_{name}") for name in ("conv", "prefix", "alert_above", "max_curves")}
    arguments.update(every_n_batches=old.pop("_interval"), every_n_epochs=old.pop("_epochs"))
    arguments.update(panels=old.pop("_has_panels"))
    if auditor := old.pop("_auditor"):
        arguments.update(module=auditor._path, example_input=auditor._example)
    return Parts(arguments, {**old.pop("_metric").state_dict()["state"], "history": asdict(old.pop("_history"))})


def take_apart(old: dict[str, Any]) -> Parts:
    """Leaves in `old` only the attributes that a subclass added."""
    selection = old.pop("_selection").settings()
    arguments, state = (_normalization if "_normalizer" in old else _clipping if "_biases" in old else _monitor)(old)
    for name in ("_run", "_limit_has_changed", "_fingerprints", "_has_unchecked_state", "_new_sizes", "_dashboard"):
        old.pop(name, None)
    return Parts({**arguments, **selection}, state)
