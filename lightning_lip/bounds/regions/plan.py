from typing import Any


def find_shortcuts(graph: Any, p: float, seconds: float) -> Any:
    return {}
