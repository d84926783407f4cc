"""Private names in torch's state dicts."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

# By the path of each module, what it saved about the format of its entries.
Metadata = Mapping[str, Mapping[str, Any]]

# The attribute under which the result of `torch.compile` holds the model.
COMPILED = "_orig_mod"
# Those of activation checkpointing and FSDP1. They are in the paths of modules and of metadata, but not in keys.
HIDDEN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# What `load_state_dict(assign=True)` leaves in the metadata that it was given.
ASSIGNED = "assign_to_params_buffers"


def metadata_of(state: Mapping[str, Any]) -> Metadata:
    """Empty for one that was rebuilt as a plain dict, or read from a safetensors file."""
    return getattr(state, "_metadata", None) or {}


def with_metadata(entries: Mapping[str, Any], metadata: Metadata) -> dict[str, Any]:
    state: Any = OrderedDict(entries)
    state._metadata = OrderedDict(metadata)
    return state  # type: ignore[no-any-return]
