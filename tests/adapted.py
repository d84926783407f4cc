"""Small models under real peft adapters, and their merged weights by peft's own arithmetic."""

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tests.custom_layers import norms

# Each with an input.
BASES = {
    "linear": (lambda: nn.Linear(24, 20), lambda: torch.randn(8, 24)),
    "conv1d of GPT-2": (lambda: Conv1D(20, 24), lambda: torch.randn(8, 24)),
    "convolution": (lambda: nn.Conv2d(3, 10, 3, padding=1), lambda: torch.randn(4, 3, 5, 5)),
    "embedding": (lambda: nn.Embedding(30, 12), lambda: torch.arange(30)),
}


def with_lora(model, targets=("0",), **options):
    is_transposed = any(isinstance(layer, Conv1D) for layer in model.modules())
    options = {"r": 2, "lora_alpha": 8, "fan_in_fan_out": is_transposed, **options}
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=list(targets), **options))


def tuners(model):
    return [layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]


def merged(tuner):
    deltas = (tuner.get_delta_weight(name) for name in tuner.active_adapters)
    return sum(deltas, tuner.base_layer.weight.double()).detach()


def merged_sigmas(model):
    return [norms(merged(tuner).flatten(1))[0] for tuner in tuners(model)]
