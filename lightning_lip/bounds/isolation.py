"""Running the user's model many times, and leaving it as it was."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_lip.functional.double_backward import twice_differentiable
from lightning_lip.weights.input_sizes import observed_by
from lightning_lip.weights.weight import in_eval_mode

F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(function: F) -> F:
    """Have a compiled caller, such as a `training_step`, leave its graph to run this function."""
    return cast(F, torch.compiler.disable(function))


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(items)


@contextmanager
def _on_copies(model: nn.Module) -> Iterator[None]:
    """A forward pass, or an override of `train`, may write to anything that its module holds.

    So the passes get copies of the tensors. Restoring values in place would break graphs that hold them.
    """
    copies: dict[Tensor, Tensor] = {}
    with ExitStack() as undo:
        for layer in model.modules():
            for container in (vars(layer), *vars(layer).values()):
                if type(container) in (dict, OrderedDict, list, set):
                    undo.callback(_refill, container, copy.copy(container))
            parameters = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
            for name, tensor in {**parameters, **dict(layer.named_buffers(recurse=False))}.items():
                if tensor not in copies:
                    clone = tensor.detach().clone()
                    copies[tensor] = nn.Parameter(clone, requires_grad=False) if name in parameters else clone
                undo.callback(setattr, layer, name, tensor)  # TorchScript keeps its tensors outside `vars`.
                setattr(layer, name, copies[tensor])
        yield


@contextmanager
def untouched(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Run the model in eval mode and in its own precision. Its state and the random generators are restored."""
    devices = [] if device.type == "cpu" else [device]
    with (
        observed_by(),
        isolate_rng(include_cuda=False),
        torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"),
        torch.autocast(device.type, enabled=False),
        torch.inference_mode(False),
        _on_copies(model),
        in_eval_mode(model),
        twice_differentiable(model),
    ):
        yield
