"""What all checkpoint state shares: a format version, and settings that may change during a run."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

FORMAT_VERSION = 2


def stamp(**state: Any) -> dict[str, Any]:
    """Add the format version. State holds tensors and primitives only, for `weights_only=True`."""
    return {"format_version": FORMAT_VERSION, **state}


def check_version(state: Mapping[str, Any], owner: str) -> None:
    version = state.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"The checkpoint's {owner} state has format version {version!r}, and this release of "
            f"lightning_lip reads up to version {FORMAT_VERSION}. Upgrade lightning_lip to open it."
        )


class Setting:
    """A number, or a dict of numbers, that a schedule may change during training.

    A resumed run continues from the scheduled value, unless its constructor was given another
    number than the saved run's was: then the user has asked for a change.
    """

    def __init__(self, name: str, value: Any, check: Callable[[str, Any], Any]) -> None:
        self._name = name
        self._check = check
        self._configured = self.value = check(name, value)

    @property
    def name(self) -> str:
        return self._name

    def checked(self, value: Any) -> Any:
        return self._check(self.name, value)

    def set(self, value: Any) -> None:
        self.value = self.checked(value)

    def state_dict(self) -> dict[str, Any]:
        return {"configured": copy(self._configured), "value": copy(self.value)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if repr(state["configured"]) == repr(self._configured):  # The order of a dict's patterns counts.
            self.value = copy(state["value"])
