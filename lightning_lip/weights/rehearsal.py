"""One extra call of a layer that leaves no mark, and shows what the layer does with its weights."""

import copy
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lightning_lip.functional.convolution import Size
from lightning_lip.internals import of_torch
from lightning_lip.weights.form import Form
from lightning_lip.weights.observers import REHEARSAL, observed_by
from lightning_lip.weights.tracing import Findings, Functions, Tracer
from lightning_lip.weights.uses import form_of


class Sighting(NamedTuple):
    """What one call showed of one weight."""

    form: Form | None = None
    problem: str | None = None  # Completes "It ...".
    is_in_product: bool = False
    is_term: bool = False
    input_size: Size = ()  # The largest that it convolved.
    has_failed: bool = False


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, (list, deque)) else container.update)(items)


def restore_later(layer: nn.Module, undo: ExitStack, but: object = None) -> None:
    """A forward pass may write to any of its layer's attributes, and to the containers among them."""
    for container in (vars(layer), *vars(layer).values()):
        if type(container) in (dict, OrderedDict, list, set, deque) and container is not but:
            undo.callback(_refill, container, container.copy())  # `copy.copy` would leave our hooks out.


def replace_until(undo: ExitStack, layer: nn.Module, name: str, tensor: Tensor) -> None:
    """Passes get copies of tensors, since restoring values in place would break the graphs that hold them."""
    undo.callback(setattr, layer, name, getattr(layer, name))  # TorchScript keeps its tensors outside `vars`.
    setattr(layer, name, tensor)


def _plain_tensors(layer: nn.Module) -> dict[str, Tensor]:
    own = {name: value for name, value in vars(layer).items() if torch.is_tensor(value)}
    return {**own, **dict(layer.named_buffers(recurse=False))}


class _Detaching(TorchFunctionMode):
    """`deepcopy` refuses tensors that are part of a graph."""

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


@contextmanager
def _without_a_mark(layer: nn.Module, device: torch.device) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(observed_by(REHEARSAL))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        is_cpu = device.type == "cpu"
        undo.enter_context(
            torch.random.fork_rng([] if is_cpu else [device], device_type="cuda" if is_cpu else device.type)
        )
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        # The real call would find casts there that no gradient passes through.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for each in layer.modules():
            tensors = [*each.parameters(recurse=False), *each.buffers(recurse=False)]
            if any(map(nn.parameter.is_lazy, tensors)):  # It takes its shape now, and must keep it.
                continue
            # FSDP2 exchanges shards and gathered copies during the call, and must find them as it left them.
            restore_later(each, undo, but=of_torch.parameter_table(each))
            if not isinstance(each, FSDPModule):
                of_torch.forward_hooks(each).clear()
            for name, tensor in _plain_tensors(each).items():
                replace_until(undo, each, name, tensor.detach().clone())
        for name, parameter in dict(layer.named_parameters(recurse=False)).items():
            if not nn.parameter.is_lazy(parameter):
                replace_until(undo, layer, name, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))
        undo.enter_context(parametrize.cached())
        yield


def _sighting(findings: Findings, shape: Sequence[int]) -> Sighting:
    form = form_of(findings.uses, shape) if findings.uses else None
    problem = findings.problem or ("is applied as several different maps" if findings.uses and not form else None)
    sizes = [use.input_size for use in findings.uses if use.input_size]
    size = tuple(map(max, zip(*sizes, strict=False)))
    return Sighting(form, problem, findings.is_in_product, findings.is_term and not findings.uses, size)


def _at(layer: nn.Module, path: str) -> Tensor:
    holder, _, attribute = path.rpartition(".")
    tensor: Tensor = getattr(layer.get_submodule(holder), attribute)
    return tensor


def rehearse(
    layer: nn.Module, paths: Collection[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Sighting]:
    """Call the layer on copies of its arguments. `paths` lead from it to the weights to follow."""
    try:
        with _without_a_mark(layer, next(layer.parameters()).device):
            weights = {path: _at(layer, path) for path in paths}
            with _Detaching():
                args, kwargs = copy.deepcopy((args, kwargs), {id(each): each for each in layer.modules()})
            constants = [tensor for each in layer.modules() for tensor in _plain_tensors(each).values()]
            tracer = Tracer(weights, layer.parameters(), constants)
            try:
                with Functions(tracer), tracer:
                    layer.forward(*args, **kwargs)
            finally:
                tracer.restore_generators()
    except Exception as error:  # It is the user's code that runs, so any type can come.
        return failure(paths, error)
    return {path: _sighting(findings, weights[path].shape) for path, findings in tracer.findings.items()}


def failure(paths: Collection[str], error: Exception) -> dict[str, Sighting]:
    cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return dict.fromkeys(paths, Sighting(problem=f"could not be watched ({cause})", has_failed=True))
