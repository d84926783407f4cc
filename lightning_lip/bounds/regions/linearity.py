"""Which steps are affine in what varies."""

from lightning_lip.bounds.custom import user_rules
from lightning_lip.bounds.graph.step import Step, kinds
from lightning_lip.bounds.rules.movement import SELECTIONS, SUMS
from lightning_lip.bounds.rules.resampling import RESAMPLINGS

# Probes are this large, so that biases vanish beside them in float64. A power of two scales without rounding.
AMPLITUDE = 2.0**200

_IN_ALL_ARGUMENTS = kinds(
    SELECTIONS,
    SUMS,
    RESAMPLINGS,
    "add sub rsub neg index_add scatter_add",
    "_fft_r2c _fft_c2r _fft_c2c view_as_real view_as_complex complex _conj _conj_physical conj_physical _neg_view",
)
PRODUCTS = kinds("mul linear matmul mm bmm mv dot addmm baddbmm convolution")
_FACTORS = {"linear": "input weight", "convolution": "input weight", "addmm": "mat1 mat2", "baddbmm": "batch1 batch2"}


def is_ours(step: Step) -> bool:
    """Whether its name tells what it computes, and no rule of the user's speaks for it."""
    return step.failure is None and not step.is_ragged and step.layer is None and step.name not in user_rules()


def is_linear(step: Step) -> bool:
    if not is_ours(step) or not all(each.is_real or each.dtype.is_complex for each in (step, *step.sources)):
        return False
    varying = [name for name, value in step.arguments.items() if isinstance(value, Step)]
    if step.name in PRODUCTS:
        return len([name for name in varying if step.kind not in _FACTORS or name in _FACTORS[step.kind].split()]) <= 1
    if step.name == "aten.div":
        return varying == ["input"] and not step.arguments.get("rounding_mode")
    if step.name == "aten.batch_norm":
        return varying == ["input"] and not step.arguments["training"]
    return step.name in _IN_ALL_ARGUMENTS and not (step.name == "aten.view" and step.dtype != step.sources[0].dtype)
