"""`audit`: both bounds of an unmodified model."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from tqdm.auto import tqdm

from lightning_lip import arguments
from lightning_lip.bounds.custom import MARKER
from lightning_lip.bounds.example import checked_example, first_samples
from lightning_lip.bounds.graph import ExportError, Graph, name_of
from lightning_lip.bounds.isolation import untouched
from lightning_lip.bounds.lower import Witness, jittered, lower_bound
from lightning_lip.bounds.network import Network
from lightning_lip.bounds.report import AuditReport, Layer
from lightning_lip.bounds.rules.movement import REORDERINGS, RESHAPES
from lightning_lip.bounds.upper import Walk
from lightning_lip.functional.convolution_norms import convolution_bound
from lightning_lip.functional.norms import matrix_bound
from lightning_lip.functional.precision import never_compiled
from lightning_lip.weights.coverage import linear_maps
from lightning_lip.weights.input_sizes import InputSizes
from lightning_lip.weights.observers import observed_by
from lightning_lip.weights.selection import plain_name

# Covers the rounding of the float64 arithmetic in the rules.
ROUNDING = 1e-9
_UNLISTED = {"getitem", *(f"aten.{name}" for name in f"{RESHAPES} {REORDERINGS}".split())}


@never_compiled
def audit(
    module: nn.Module, example_input: Tensor, *, p: float = 2, steps: int = 20, progress: bool = True
) -> AuditReport:
    """Bracket the Lipschitz constant of a model in eval mode, for inputs of this shape. The model is left as it was.

    The upper bound holds for every input, in exact arithmetic. It is `inf` if any operation has no sound
    rule, and the report then names it. The lower bound is the Jacobian's norm at some input.

    Args:
        module: The model. It takes one tensor, and returns a tensor, or a tuple or dict of them.
        example_input: Samples on axis 0. The search for the lower bound starts from the first few.
        p: The norm: 1, 2 or `math.inf`.
        steps: Steps of gradient ascent for the lower bound.
        progress: Show a progress bar if it takes more than a second.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid())
        >>> _ = nn.init.eye_(model[0].weight)
        >>> report = audit(model, torch.zeros(1, 4))
        >>> round(report.lower_bound, 3), round(report.upper_bound, 3)
        (0.25, 0.25)
    """
    p, steps = checked_order(p), arguments.count("steps", steps)
    inputs = checked_example(module, example_input, p)
    network = Network(module)
    with untouched(module, inputs.device), tqdm(desc="Audit", disable=not progress, delay=1, leave=False) as bar:
        report, walk = examine(network, first_samples(network, inputs), p, steps, bar)
    if walk is None:
        warnings.warn(f"There is no upper bound: {report.unbounded['the model']}.", stacklevel=3)
    return report


def checked_order(value: float | str) -> float:
    p = arguments.norm_order("p", value)
    if p not in (1, 2, math.inf):
        raise ValueError(f"`p` must be 1, 2 or `math.inf`, but got {p:g}.")
    return p


def examine(network: Network, inputs: Tensor, p: float, steps: int, bar: Any) -> tuple[AuditReport, Walk | None]:
    """The report, and the walk that gave its upper bound, if there was a graph. It runs within `untouched`."""
    try:
        walk = Walk(Graph(network, inputs), p)
        bar.total = len(walk.graph.steps) + steps
        with torch.no_grad():
            upper = walk.bound(bar.update) * (1 + ROUNDING)
        if upper < math.inf:
            walk.graph.check_against_model(jittered(inputs))
    except ExportError as error:
        bar.reset(steps)
        witness = _witness(network, inputs, p, steps, bar.update)
        layers = list(_weight_layers(network, inputs, p))
        return AuditReport(math.inf, witness.bound, layers, {"the model": str(error)}, p), None
    witness = _witness(network, inputs, p, steps, bar.update)
    unbounded = {f"{_path(node)} ({name_of(node)}, node {node.name})": why for node, why in walk.failures.items()}
    if witness.bound > upper:
        unbounded["the model"] = (
            f"its slope reaches {witness.bound:.6g}, where the rules allow {upper:.6g}. Check any rule that you "
            "registered, and look for state or random numbers that change between its passes"
        )
        upper = math.inf
    return AuditReport(upper, witness.bound, list(_graph_layers(walk, witness)), unbounded, p), walk


def _witness(network: Network, inputs: Tensor, p: float, steps: int, advance: Callable[[], object]) -> Witness:
    try:
        return lower_bound(network, inputs, p, steps, advance)
    except RuntimeError as error:
        warnings.warn(f"The lower bound is 0, because the model's input gradient failed: {error}", stacklevel=5)
        return Witness(0.0, inputs, inputs)


def _path(node: Node) -> str:
    paths = (
        [str(node.args[2])]
        if name_of(node) == MARKER
        else [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    )
    return plain_name(paths[-1].partition("model.")[2] if paths else "") or node.name


@torch.no_grad()
def _graph_layers(walk: Walk, witness: Witness) -> Iterator[Layer]:
    graph = walk.graph
    moves = dict(graph.moves(witness.first, witness.second, walk.p))
    for linear, normalization in walk.folded.items():
        moves[linear] = moves[normalization]
    slack = {
        node: signal.bound * moves[graph.input] / moves[node]
        for node, signal in walk.signals.items()
        if 0 < moves.get(node, 0) < math.inf and 0 < signal.bound < math.inf
    }
    absorbed = set(walk.folded.values())
    for node in graph.steps:
        if node in walk.failures or not (name_of(node) in _UNLISTED or node in absorbed):
            operation = name_of(node).removeprefix("aten.") + (" + batch_norm" if node in walk.folded else "")
            if name_of(node) == MARKER:
                operation = type(graph.network.get_submodule(str(node.args[2]))).__name__
            before = max((slack.get(source, 0) for source in graph.sources(node)), default=0)
            looseness = slack[node] / before if before and node in slack else None
            yield Layer(_path(node), operation, walk.signals[node].constant, walk.signals[node].bound, looseness)


@torch.no_grad()
def _weight_layers(network: Network, inputs: Tensor, p: float) -> Iterator[Layer]:
    """Without a graph, each weight's own norm is all that can be said."""
    weights, sizes = linear_maps(network.model), InputSizes()
    kernels = sizes.watch([weight for weight in weights if not weight.is_tied])
    with observed_by(sizes):
        network(inputs)
    sizes.release()
    sizes.applied.update(sizes.changes(kernels, sizes.take_seen(kernels)))
    for weight in weights:
        name, kind = plain_name(weight.name).removesuffix(".weight"), type(weight.layer).__name__
        if weight.input_sizes is not None and weight.is_ready:
            yield Layer(name, kind, convolution_bound(weight.convolution, weight.tensor, p))
        elif weight.tensor.ndim == 2:
            yield Layer(name, kind, matrix_bound(weight.tensor, p))
