"""From a model and an input to a graph."""

import warnings
from contextlib import ExitStack

import torch
from torch import Tensor

from lightning_lip.bounds.custom import user_rules
from lightning_lip.bounds.graph.graph import Graph, leading_to
from lightning_lip.bounds.graph.readings import extremes_of_readings, plain
from lightning_lip.bounds.graph.reads import VOUCHING, ReadWatch
from lightning_lip.bounds.graph.recorder import Recorder
from lightning_lip.bounds.graph.ruled import marking_outputs
from lightning_lip.bounds.graph.step import Step, TraceError
from lightning_lip.bounds.network import Network
from lightning_lip.bounds.rules import KNOWN
from lightning_lip.internals import of_torch


@torch.no_grad()
def trace(network: Network, inputs: Tensor, *, trust_reads: bool) -> Graph:
    """The pass is an eager one on real values, so the model does in it what it always does."""
    paths, inputs = network.paths(), inputs.clone()
    recorder = Recorder({*KNOWN, *(key for key in user_rules() if isinstance(key, str))}, paths)
    watch, start = ReadWatch(recorder), recorder.add("input", lambda: inputs, {}, inputs)
    recorder.memory.write(inputs, start)
    failure = None
    with ExitStack() as stack:
        stack.callback(watch.ledger.close)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # The model has given its warnings in an earlier pass.
        stack.enter_context(marking_outputs(paths, recorder))
        # Fused kernels would pass the recorder by.
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        stack.enter_context(of_torch.below_autograd())
        for context in () if trust_reads else (extremes_of_readings(), of_torch.converting_checks(plain), watch):
            stack.enter_context(context)
        try:
            with recorder:
                outputs = network.joined(inputs)
        except Exception as error:  # It is the user's code that runs, so any type can come.
            failure = error
    if not trust_reads and (reads := recorder.reads or (watch.handed_out if failure else [])):
        raise TraceError(f"{reads[0]}, so they can steer the model where no graph follows. {VOUCHING}")
    if failure:
        summary = str(failure).strip().partition("\n")[0][:200]
        raise TraceError(
            f"its operations cannot be recorded, which is done without autograd ({type(failure).__name__}: {summary})"
        ) from failure
    results = [recorder.memory.read(output) for output in outputs]
    ends = [result for result in results if isinstance(result, Step)]
    recorder.memory.clear()  # Its copies would live on until the next garbage collection.
    recorder.steps.clear()
    return Graph(network, start, leading_to(ends, start), results)
