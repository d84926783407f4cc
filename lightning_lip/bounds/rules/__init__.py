"""The table of rules, by the name of the ATen operation. Alone, an operation that is not here has no bound."""

from lightning_lip.bounds.graph.step import kinds
from lightning_lip.bounds.rules import activations, arithmetic, linear, movement, normalization, pooling, resampling
from lightning_lip.bounds.signal import Rule

RULES: dict[str, Rule] = {
    name: rule
    for table in (activations, arithmetic, linear, movement, normalization, pooling, resampling)
    for names, rule in table.RULES.items()
    for name in kinds(names)
}

REASONS = {
    name: reason
    for names, reason in {
        "scaled_dot_product_attention _native_multi_head_attention _transformer_encoder_layer_fwd": (
            "attention has no Lipschitz constant on unbounded inputs"
        ),
        "lstm gru glu bilinear": "it multiplies two activations",
        "hardshrink round floor ceil trunc sign": "it is not continuous",
        "exp expm1 log log1p sqrt rsqrt reciprocal pow var std": "its slope has no bound",
        "rnn_tanh rnn_relu": "no rule is known for it",
    }.items()
    for name in kinds(names)
}

COMPARISONS = "gt ge lt le eq ne"
ELEMENTWISE = kinds(
    activations.ACTIVATIONS,
    *arithmetic.RULES,
    COMPARISONS,
    "exp expm1 log log1p sqrt rsqrt reciprocal pow sign where masked_fill logical_not bitwise_not",
    "logical_and logical_or bitwise_and bitwise_or",
)
# The recorded pass keeps these whole, since their parts would have looser bounds or obscure causes.
KNOWN = {*RULES, *REASONS, *ELEMENTWISE}
