"""Messages for the layers that import no Lightning."""

import warnings

import torch.distributed as dist


def missing_extra(subject: str, extra: str) -> str:
    return f"{subject} needs the `{extra}` extra: `pip install 'lightning-lip[{extra}]'`."


def warn(message: str) -> None:
    """On the first rank only, since all ranks would say the same."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        warnings.warn(message, stacklevel=2)
