"""Runnable examples and benchmarks. They are not part of the installed package."""

from importlib.util import find_spec

if not all(map(find_spec, ("jsonargparse", "matplotlib", "mlxtend", "sklearn"))):
    raise ImportError("The recipes need the `recipes` extra: run `pip install '.[recipes]'` in the clone.")
