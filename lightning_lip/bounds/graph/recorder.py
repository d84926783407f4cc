"""Recording each ATen operation that touches a tensor which depends on the input."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lip.bounds.custom import operation_name
from lightning_lip.bounds.graph import places
from lightning_lip.bounds.graph.memory import Memory, storage_of
from lightning_lip.bounds.graph.step import Step, kinds
from lightning_lip.internals import of_torch
from lightning_lip.internals.of_torch import tensors_in

aten = torch.ops.aten

# They use only the shape of their first argument.
_SHAPE_ONLY = kinds(
    "zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty new_empty_strided fill zero copy"
)
# They give numbers that do not depend on a tensor's values.
_METADATA = kinds("is_same_size is_pinned is_set_to sym_size sym_stride sym_numel sym_storage_offset is_contiguous")
_ALIASES = kinds("alias detach as_strided")
# The graph may run on tensors with other strides, or under `vmap`, of which there are no such views.
_REPLAYED_AS = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten._neg_view.default: aten.neg.default,
}

# C++ takes a size from an integer tensor's memory in these, unseen by any mode.
_SIZED_BY_VALUES = kinds("tensor_split one_hot narrow repeat_interleave")

_decompositions = cache(torch.export.default_decompositions)


def _is_random(operation: Any, arguments: Mapping[str, Any]) -> bool:
    switches = (arguments.get(name, True) for name in ("train", "training", "dropout_p", "dropout"))
    return torch.Tag.nondeterministic_seeded in operation.tags and all(switches)


def _is_ragged(operation: Any, sources: Sequence[Step]) -> bool:
    if operation in (aten.index.Tensor, aten.masked_select.default):
        return any(source.dtype in (torch.bool, torch.uint8) for source in sources)
    if operation_name(operation) in _SIZED_BY_VALUES:
        return True
    return torch.Tag.dynamic_output_shape in operation.tags or operation is aten.where.default


class Recorder(of_torch.DispatchMode):
    """Operations that are not named in `whole` are split into their parts, if torch knows any.

    Attributes:
        steps: In the order of the pass.
        reads: Each way in which the input's values have left the graph, for a message.
        is_busy: Whether the code that runs is the recorder's, and not the model's.
    """

    def __init__(self, whole: Collection[str], paths: Mapping[nn.Module, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._whole, self._paths = whole, paths
        self.memory = Memory(self.add)
        self.steps: list[Step] = []
        self.reads: list[str] = []
        self.is_busy = False

    @contextmanager
    def busy(self, is_busy: bool = True) -> Iterator[None]:
        was_busy, self.is_busy = self.is_busy, is_busy
        try:
            yield
        finally:
            self.is_busy = was_busy

    def add(self, name: str, function: Callable[..., Any], arguments: dict[str, Any], result: Tensor) -> Step:
        stride = result.stride() if result.layout == torch.strided else ()
        step = Step(name, function, arguments, tuple(result.shape), stride, result.dtype, result.device)
        step.index, step.path = len(self.steps), places.running_module(self._paths)
        step.is_ragged = result.ndim > 0 and any(source.is_ragged for source in step.sources)
        self.steps.append(step)
        return step

    def operands(self, nested: Any) -> Any:
        """With a Step or a constant for each tensor."""
        return of_torch.map_tensors(self.memory.read, nested)

    def spoil(self, tensor: Tensor, name: str, failure: str, *, is_ragged: bool = False) -> None:
        """The tensor depends on the input, or on chance, in a way that no graph holds."""
        values = tensor.clone()
        step = self.add(name, lambda: values, {}, tensor)
        step.failure, step.is_ragged = failure, is_ragged
        self.memory.write(tensor, step)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if self.is_busy:
            return func(*args, **(kwargs or {}))
        with self.busy():
            return self._dispatch(func, args, kwargs or {})

    def _recorded(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self.busy(False), self:
            return function(*args, **kwargs)

    def _dispatch(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, written = operation_name(operation), of_torch.written_tensors(operation, args, kwargs)
        if name in _SHAPE_ONLY and self.memory.varies(args[0]) and not self.memory.is_ragged(args[0]):
            args = (torch.zeros_like(args[0]), *args[1:])
        is_random = _is_random(operation, of_torch.named_arguments(operation, args, kwargs))
        # `Memory` finds what an alias holds, or a tensor with new strides.
        is_restrided = torch.Tag.inplace_view in operation.tags or name in _ALIASES
        varying = [tensor for tensor in tensors_in((args, kwargs)) if self.memory.varies(tensor)]
        if is_restrided or not (is_random or varying):
            for tensor in written:
                self.memory.forget(tensor)
            return operation(*args, **kwargs)
        if operation is aten._convolution.default:  # As a traced script has it, with cuDNN's flags at the end.
            return self._recorded(aten.convolution.default, args[:9], {})
        # The parts of an operation would take a size that depends on the input for a constant.
        takes_sizes = name in _SIZED_BY_VALUES and not all(tensor.is_floating_point() for tensor in varying)
        may_split = name.removesuffix("_") not in self._whole and not (
            takes_sizes or any(map(self.memory.is_ragged, varying))
        )
        if may_split and (parts := of_torch.composite_kernel(operation)):
            return self._recorded(parts, args, kwargs)
        if is_random:
            return self._spoiled(operation, args, kwargs, written, "it is random")
        if written:
            return self._write(operation, args, kwargs, written)
        if may_split and operation in _decompositions():
            result = self._recorded(_decompositions()[operation], args, kwargs)
            if result is not NotImplemented:
                return result
        return self._record(operation, args, kwargs)

    def _spoiled(
        self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[Tensor], failure: str
    ) -> Any:
        result = operation(*args, **kwargs)
        for tensor in {*written, *tensors_in(result)}:
            self.spoil(tensor, operation_name(operation).removesuffix("_"), failure)
        return result

    def _write(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        """As the operation's twin that makes a new tensor, and a copy."""
        twin = of_torch.out_of_place(operation)
        if twin is None or len(written) > 1 or not any(each is written[0] for each in (*args, *kwargs.values())):
            return self._spoiled(operation, args, kwargs, written, "no rule is known for its in-place form")
        (target,) = written
        options = {key: value for key, value in kwargs.items() if value is not target}
        result = self._recorded(lambda: twin(*args, **options).to(target.dtype), (), {})
        value = self.memory.read(result)
        if len(options) < len(kwargs):  # As `out=` does.
            target.resize_(result.shape)
        self.memory.write(target.copy_(result), value)
        return target

    def _record(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, named = operation_name(operation), of_torch.named_arguments(operation, args, kwargs)
        arguments, function = self.operands(named), _replay(operation, len(args), list(kwargs))
        result = operation(*args, **kwargs)
        if name not in _METADATA and any(isinstance(each, Number) for each in of_torch.flattened(result)[0]):
            self.reads.append(places.described_read("as a Python number"))
        given = {id(storage_of(tensor)) for tensor in tensors_in(named) if self.memory.varies(tensor)}
        for pick, tensor in enumerate(tensors_in(result)):
            step = self.add(name, function, arguments, tensor)
            step.pick, step.is_ragged = pick, step.is_ragged or _is_ragged(operation, step.sources)
            (self.memory.view if id(storage_of(tensor)) in given else self.memory.write)(tensor, step)
        if named.get("training") or named.get("use_input_stats"):  # Their schemas do not own up to this write.
            for statistic in tensors_in([named.get("running_mean"), named.get("running_var")]):
                self.spoil(statistic, name, "no rule is known for the running statistics that it updates")
        return result


def _replay(operation: Any, positional: int, keywords: Sequence[str]) -> Callable[..., Any]:
    """Takes all the arguments by name, and passes on those that the model gave."""
    replayed = _REPLAYED_AS.get(operation, operation)
    return lambda **named: replayed(*list(named.values())[:positional], **{key: named[key] for key in keywords})
