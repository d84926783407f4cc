"""Watching for the ways in which values leave tensors without an ATen operation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lightning_lip.bounds.graph import places
from lightning_lip.bounds.graph.readings import Ledger, Reading, plain, readings_in
from lightning_lip.bounds.graph.recorder import Recorder
from lightning_lip.internals import of_torch
from lightning_lip.internals.of_torch import tensors_in

VOUCHING = "If that cannot change its outputs, pass `trust_reads=True`"

_READS = {
    name: how
    for names, how in {
        "__bool__": "as a condition",
        "__float__ __int__ __index__ __complex__": "as a Python number",
        "numpy __array__": "into NumPy",
        "apply_ map_ map2_": "into a Python function",
        "__dlpack__ __cuda_array_interface__ data_ptr storage untyped_storage __reduce_ex__": "straight from memory",
    }.items()
    for name in names.split()
}
_SIZES = {"shape", "size", "numel", "nelement"}
_OTHER_SIZES = {"stride", "nbytes", "tolist", "__len__", "__iter__", "unbind", "split", "chunk"}
# They take the values of tensors that are in a list.
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__", "__setitem__"}
_TEXTS = {"__repr__", "__format__"}


def _name(function: Any) -> str:
    """A property's own, and not that of its getter."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def _listed_tensors(nested: Any) -> list[Tensor]:
    if isinstance(nested, tuple):
        return [tensor for item in nested for tensor in _listed_tensors(item)]
    return tensors_in(nested) if isinstance(nested, list) else []


class ReadWatch(TorchFunctionMode):
    """Adds to the recorder's `reads`."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.ledger = Ledger(recorder.reads)
        self.handed_out: list[str] = []

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        recorder, kwargs, name = self._recorder, kwargs or {}, _name(func)
        if recorder.is_busy:
            return func(*args, **kwargs)
        if readings := readings_in((args, kwargs)):
            return self._from_numbers(func, plain(args), plain(kwargs), readings[0].described_use())
        varying = [tensor for tensor in tensors_in((args, kwargs)) if recorder.memory.varies(tensor)]
        if not varying:
            return func(*args, **kwargs)
        if name in _CONSTRUCTORS:
            data = tuple(args[1:2]) if name.startswith("__") else [each for each in args if not torch.is_tensor(each)]
            if any(map(recorder.memory.varies, _listed_tensors(data) + tensors_in(kwargs))):
                return self._from_numbers(func, args, kwargs, places.described_read("as a list of numbers"))
        is_ragged = recorder.memory.is_ragged(varying[0])
        if is_ragged and name in _SIZES:
            sizes = func(*args, **kwargs)
            return self._as_readings(tuple(sizes) if isinstance(sizes, tuple) else sizes, "as a tensor's size")
        if is_ragged and name in _OTHER_SIZES:
            recorder.reads.append(places.described_read("as a tensor's size"))
        elif func == Tensor.data.__set__:  # type: ignore[attr-defined]
            recorder.reads.append(places.described_read("into `.data`, where autograd loses them"))
        elif isinstance(func, of_torch.ControlFlow):
            recorder.reads.append(places.described_read(f"into `torch.{func.name()}`"))
        elif name in _READS and not places.is_logging():
            recorder.reads.append(places.described_read(_READS[name]))
        if name not in (*_READS, *_TEXTS, "item", "tolist"):
            return func(*args, **kwargs)
        with recorder.busy():
            result = func(*args, **kwargs)
        return self._as_readings(result, f"by `.{name}()`") if name in ("item", "tolist") else result

    def _as_readings(self, numbers: Any, how: str) -> Any:
        origin = places.described_read(how)
        self.handed_out.append(origin)
        leaves, structure = of_torch.flattened(numbers)
        return of_torch.unflattened([Reading(leaf, origin, self.ledger) for leaf in leaves], structure)

    def _from_numbers(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Any, read: str) -> Any:
        """The result does harm only if the outputs depend on it."""
        recorder = self._recorder
        count = len(recorder.reads)
        result = func(*args, **kwargs)
        del recorder.reads[count:]
        made = tensors_in(args[0] if _name(func) == "__setitem__" else result)
        if not made:
            recorder.reads.append(read)
        with recorder.busy():
            for tensor in made:
                recorder.spoil(tensor, _name(func), f"{read}. {VOUCHING}", is_ragged=True)
        return result
