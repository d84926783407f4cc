"""What a forward pass needs so that its input gradient can be differentiated, and leaves no mark."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def _warn_of_coupling(name: str, *_: Any) -> None:
    warnings.warn(
        f"The input gradient runs through the batch normalization layer {name!r}, which couples the samples "
        "of a batch, so it is not each sample's own gradient. Use LayerNorm or GroupNorm there.",
        stacklevel=1,
    )


def _refuse_synchronized(name: str, layer: nn.SyncBatchNorm, *_: Any) -> None:
    """In eval mode, or alone in its group, the layer is a plain batch normalization."""
    if layer.training and dist.is_initialized() and dist.get_world_size(layer.process_group) > 1:
        raise ValueError(
            f"A gradient penalty cannot run through the SyncBatchNorm layer {name!r} in training mode, since torch "
            "cannot differentiate its backward pass. Use LayerNorm or GroupNorm there, or keep that layer in eval "
            "mode. Lightning's `sync_batchnorm=True` makes such a layer of every BatchNorm."
        )


def refuse_sharded(network: object) -> None:
    module = getattr(network, "__self__", network)
    if isinstance(module, nn.Module) and (
        any(isinstance(layer, FSDPModule) for layer in module.modules())
        or any(isinstance(parameter, DTensor) for parameter in module.parameters())
    ):
        raise ValueError(
            "A gradient penalty cannot run through a sharded network: FSDP2 frees the weights that the second "
            "backward pass needs. Use `strategy='ddp'`, or SpectralPenalty or SpectralNormalization."
        )


def _protect(name: str, layer: nn.Module, undo: ExitStack) -> None:
    if isinstance(layer, FSDPModule):
        refuse_sharded(layer)
    if isinstance(layer, nn.RNNBase):
        undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
    if isinstance(layer, nn.SyncBatchNorm):  # A hook, since the penalty may never reach this layer.
        undo.enter_context(layer.register_forward_pre_hook(partial(_refuse_synchronized, name)))
    if isinstance(layer, _BATCH_NORMS) and (layer.training or layer.running_mean is None):
        undo.enter_context(layer.register_forward_pre_hook(partial(_warn_of_coupling, name)))
    if layer.training and vars(layer).get("track_running_stats"):
        # The forward pass updates copies. Restoring values in place would break graphs that hold them.
        for attribute, statistic in list(layer.named_buffers(recurse=False)):
            if not nn.parameter.is_lazy(statistic):
                undo.callback(setattr, layer, attribute, statistic)
                setattr(layer, attribute, statistic.clone())


@contextmanager
def twice_differentiable(network: object) -> Iterator[None]:
    """Record gradients with kernels that have a double backward, and keep running statistics as they are.

    Compiled graphs, fused attention and cuDNN's RNNs have none. Layers can be seen only if `network`
    is a module, or a method of one.
    """
    module = getattr(network, "__self__", network)
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        if isinstance(module, nn.Module):
            for name, layer in module.named_modules():
                _protect(name, layer, undo)
        yield
