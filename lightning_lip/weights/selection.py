"""`include` and `exclude`: dotted paths and globs, matched against a model's weights."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache

from torch import nn

from lightning_lip import arguments
from lightning_lip.weights.weight import Weight

Patterns = str | Sequence[str] | None

# `torch.compile` and activation checkpointing put these into names. A pattern may leave them out.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def _as_tuple(argument: str, patterns: Patterns) -> tuple[str, ...]:
    if patterns is None:
        return ()
    items = patterns if isinstance(patterns, (list, tuple)) else [patterns]
    return tuple(arguments.text(argument, item, "critic") for item in items)


def plain_name(name: str) -> str:
    """The name that the weight would have in the unwrapped model."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _names(aliases: Sequence[str]) -> set[str]:
    return {*aliases, *map(plain_name, aliases)}


def _paths(name: str) -> Iterator[str]:
    """The name, and each path above it, longest first."""
    while name:
        yield name
        name = name.rpartition(".")[0]


def _matches(pattern: str, beneath: Mapping[str, Sequence[tuple[int, str]]]) -> set[int]:
    """The longest start of the pattern that is a real path is read as it stands, and only the rest as a glob."""
    path = next((path for path in _paths(pattern) if path in beneath), "")
    glob, start = pattern[len(path) :], len(path)
    return {
        index
        for index, name in beneath.get(path, ())
        if not glob or fnmatchcase(name[start:], glob) or fnmatchcase(name[start:], f"{glob}.*")
    }


@lru_cache(maxsize=16)
def _resolve(patterns: tuple[str, ...], aliases: tuple[tuple[str, ...], ...]) -> dict[str, set[int]]:
    """Each pattern's weights, by index. Cached, since each reading asks again and a glob may scan every name."""
    beneath: dict[str, list[tuple[int, str]]] = {}
    for index, names in enumerate(aliases):
        for name in _names(names):
            for path in ("", *_paths(name)):
                beneath.setdefault(path, []).append((index, name))
    return {pattern: _matches(pattern, beneath) for pattern in patterns}


def _no_match(argument: str, pattern: str, weights: Sequence[Weight]) -> ValueError:
    names = [weight.name for weight in weights]
    paths = {path for name in names for path in _paths(name)}
    close = difflib.get_close_matches(pattern, sorted(paths), n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    known = f"Use a dotted path or glob over {arguments.listing(names)}." if names else "The model has none."
    return ValueError(f"`{argument}` pattern {pattern!r} matches no parameter.{hint} {known}")


class Selection:
    """A path takes all that lies beneath it, and `*` crosses dots. A tied weight matches by any name.

    A name that exists wins over a glob: `h[0]` means `h0` only in a model that has no `h[0]`.
    """

    def __init__(self, include: Patterns, exclude: Patterns) -> None:
        self.include = _as_tuple("include", include)
        self.exclude = _as_tuple("exclude", exclude)
        if include is not None and not self.include:
            raise ValueError("`include` is empty. Name a path, such as 'critic', or pass None for everything.")
        # Made once: it is part of a callback's `state_key`, which Lightning reads for every hook.
        self._text = f"include={sorted(self.include) or None}, exclude={sorted(self.exclude) or None}"

    def __str__(self) -> str:
        return self._text

    def settings(self) -> dict[str, list[str] | None]:
        return {"include": list(self.include) or None, "exclude": list(self.exclude) or None}

    def apply(self, weights: Sequence[Weight]) -> list[Weight]:
        """The chosen weights. A pattern that matches nothing is a typo, and raises."""
        if not (self.include or self.exclude):
            return list(weights)
        matches = _resolve(self.include + self.exclude, tuple(tuple(weight.aliases) for weight in weights))
        for argument, patterns in (("include", self.include), ("exclude", self.exclude)):
            for pattern in patterns:
                if not matches[pattern]:
                    raise _no_match(argument, pattern, weights)
        included = {index for pattern in self.include for index in matches[pattern]} or set(range(len(weights)))
        excluded = {index for pattern in self.exclude for index in matches[pattern]}
        return [weights[index] for index in sorted(included - excluded)]

    @cached_property
    def _included(self) -> frozenset[str]:
        return frozenset(self.include)

    def names_in_full(self, weight: Weight) -> bool:
        return not self._included.isdisjoint(_names(weight.aliases))


def submodule_listing(root: nn.Module) -> str:
    """The paths that a `module` argument may name, outermost first, for an error message."""
    paths = (name for name, _ in root.named_modules() if name)
    return arguments.listing(sorted(paths, key=lambda name: name.count(".")))
