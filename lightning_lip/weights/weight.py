"""A tensor of the model, with where it lives and how to read it without side effects."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn
from torch.nn.utils import parametrize

from lightning_lip.functional.convolution import Convolution, Size
from lightning_lip.internals import of_torch
from lightning_lip.weights.sharding import is_sharded, reshard

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)


class Weight:
    """A parameter, or a tensor that a parametrization computes from parameters. It keeps no layer alive."""

    def __init__(self, name: str, layer: nn.Module, attribute: str, compute: Callable[[], Tensor] | None = None):
        self.name, self.attribute, self.compute = name, attribute, compute
        self.layer_reference = weakref.ref(layer)
        self.aliases: list[str] = []
        self.is_tied = False
        parameter = None if compute else getattr(layer, attribute)
        # Set where the layer must not be asked again. From a forward pass until the backward pass, FSDP2 shows a
        # gathered copy in a shard's place.
        self.pinned: Tensor | None = parameter if is_sharded(parameter) else None
        # Set for a convolution that is measured as an operator. It gains the weight's name once the size is known.
        self.input_sizes: dict[str, Size] | None = None

    @property
    def layer(self) -> nn.Module:
        layer = self.layer_reference()
        if layer is None:
            raise ValueError(f"The layer of {self.name!r} was removed from the model.")
        return layer

    @property
    def tensor(self) -> Tensor:
        """What the layer's forward pass uses."""
        if self.pinned is not None:
            return self.pinned
        return self.compute() if self.compute else getattr(self.layer, self.attribute)

    @property
    def is_lazy(self) -> bool:
        """Whether a lazy layer has yet to give it a shape."""
        return self.compute is None and nn.parameter.is_lazy(self.tensor)

    @property
    def is_ready(self) -> bool:
        """Whether it can be measured. Lazy layers and convolution operators wait for their first input."""
        return not self.is_lazy and (self.input_sizes is None or self.name in self.input_sizes)

    @property
    def spatial_axes(self) -> int:
        return len(self.layer.kernel_size) if isinstance(self.layer, CONVOLUTIONS) else 0

    @property
    def convolution(self) -> Convolution:
        layer = self.layer
        assert isinstance(layer, CONVOLUTIONS)
        assert self.input_sizes is not None
        if isinstance(layer.padding, str):
            reaches = [
                (k - 1) * d * (layer.padding == "same") for k, d in zip(layer.kernel_size, layer.dilation, strict=True)
            ]
            padding = tuple((reach // 2, reach - reach // 2) for reach in reaches)
        else:
            padding = tuple((amount, amount) for amount in layer.padding)
        geometry = tuple(self.tensor.shape), self.input_sizes[self.name], layer.stride, padding, layer.dilation
        return Convolution(*geometry, layer.groups, layer.padding_mode, layer.transposed, layer.output_padding)

    @property
    def output_axis(self) -> int:
        return 1 if isinstance(self.layer, _TRANSPOSED) else 0

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """With the output axis first and the others flattened, as torch's `spectral_norm` has."""
        if self.input_sizes is not None:
            return self.convolution.matrix_shape
        shape = self.tensor.shape
        return shape[self.output_axis], shape.numel() // shape[self.output_axis]


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Afterwards each submodule has its own mode again."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        module.train(modes[module])  # An override, as in LoRA layers, may have to undo what `eval` did.
        for layer, mode in modes.items():
            layer.training = mode


def _parametrized_tensor(layer: nn.Module, attribute: str) -> Tensor:
    # In training mode, reading torch's spectral_norm would advance its power iteration.
    chain = layer.get_submodule(f"parametrizations.{attribute}")
    with in_eval_mode(chain):
        tensor: Tensor = chain()
    return tensor


def _own_tensors(layer: nn.Module) -> Iterator[tuple[str, Callable[[], Tensor] | None]]:
    hooked = of_torch.hooked_weights(layer)
    ingredients = {f"{attribute}_{suffix}" for attribute in hooked for suffix in ("orig", "g", "v")}
    yield from hooked.items()
    if parametrize.is_parametrized(layer):
        for attribute, _ in layer.get_submodule("parametrizations").named_children():
            yield attribute, partial(_parametrized_tensor, layer, attribute)
    for attribute, _ in layer.named_parameters(recurse=False, remove_duplicate=False):
        if attribute not in ingredients:
            yield attribute, None


def all_weights(module: nn.Module) -> list[Weight]:
    """Each parameter or computed weight once, under its first name. `aliases` has all of its names."""
    reshard(module)
    found: dict[object, Weight] = {}
    for path, layer in module.named_modules(remove_duplicate=False):
        if "parametrizations" in path.split("."):
            continue
        for attribute, compute in _own_tensors(layer):
            name = f"{path}.{attribute}" if path else attribute
            identity = (id(layer), attribute) if compute else id(getattr(layer, attribute))
            weight = found.setdefault(identity, Weight(name, layer, attribute, compute))
            weight.aliases.append(name)
            weight.is_tied |= layer is not weight.layer
    return list(found.values())
