"""What a trainer does not pass to its callbacks, but holds in the call that runs them."""

import inspect
from typing import Any

from lightning_lip.class_names import nearest_class


def variables_of(class_name: str, having: str = "self") -> dict[str, Any]:
    """Those of the innermost running method of this class that has the named one. Empty if there is none."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        variables = frame.f_locals
        if having in variables and nearest_class(variables.get("self"), {class_name}):
            return dict(variables)
    return {}
