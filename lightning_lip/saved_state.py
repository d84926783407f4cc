"""What all checkpoint state shares: a format version, and settings that may change during a run."""

from collections.abc import Callable, Mapping
from typing import Any

FORMAT_VERSION = 1


def stamp(**state: Any) -> dict[str, Any]:
    """Add the format version. State holds tensors and primitives only, for `weights_only=True`."""
    return {"format_version": FORMAT_VERSION, **state}


def check_version(state: Mapping[str, Any], owner: str) -> None:
    version = state.get("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint's {owner} state has format version {version!r}, and this release of "
            f"lightning_lip reads version {FORMAT_VERSION}. Upgrade lightning_lip to open it."
        )


class Setting:
    """A number that a schedule may change during training.

    A resumed run continues from the scheduled value, unless its constructor was given another
    number than the saved run's was: then the user has asked for a change.
    """

    def __init__(self, name: str, value: float, check: Callable[[str, Any], float]) -> None:
        self._name = name
        self._check = check
        self._configured = self.value = check(name, value)

    @property
    def name(self) -> str:
        return self._name

    def set(self, value: float) -> None:
        self.value = self._check(self.name, value)

    def state_dict(self) -> dict[str, float]:
        return {"configured": self._configured, "value": self.value}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        if state["configured"] == self._configured:
            self.value = state["value"]
