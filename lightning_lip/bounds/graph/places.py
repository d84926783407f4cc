"""Where in the user's model the pass is, from Python's stack."""

import inspect
import linecache
from collections.abc import Iterator, Mapping
from types import FrameType

from torch import nn

_LIBRARIES = {"lightning_lip", "torch", "numpy", "lightning", "pytorch_lightning", "lightning_utilities", "contextlib"}


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _users_frame() -> FrameType | None:
    return next((frame for frame in _frames() if _package(frame) not in _LIBRARIES), None)


def running_module(paths: Mapping[nn.Module, str]) -> str:
    owners = (frame.f_locals.get("self") for frame in _frames() if frame.f_code.co_varnames[:1] == ("self",))
    return next((paths[owner] for owner in owners if isinstance(owner, nn.Module) and owner in paths), "")


def is_logging() -> bool:
    """Whether Python's `logging` is making a message."""
    return (frame := _users_frame()) is not None and _package(frame) == "logging"


def users_line() -> str:
    if (frame := _users_frame()) is None:
        return "torch's own code"
    file = frame.f_code.co_filename
    code = linecache.getline(file, frame.f_lineno).strip()
    return f"{file}:{frame.f_lineno}" + (f" (`{code}`)" if code else "")


def described_read(how: str) -> str:
    return f"{users_line()} takes values that depend on the input {how}"
