"""Recognizing Lightning's classes by name, so that the same classes of `pytorch_lightning` match too."""

from collections.abc import Container


def nearest_class(instance: object, names: Container[str]) -> str | None:
    """The first of these names among the instance's class and its bases."""
    return next((cls.__name__ for cls in type(instance).__mro__ if cls.__name__ in names), None)
