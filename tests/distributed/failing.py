"""A scenario that goes wrong when all its work is done. It imports little, so it starts fast."""

import atexit
import os

import torch.distributed as dist

from tests.distributed.launch import run_scenarios, save


def late(ranks):
    dist.init_process_group("gloo")
    save("late", dist.get_rank())
    if dist.get_rank() == 1:
        atexit.register(os._exit, 3)


if __name__ == "__main__":
    run_scenarios(globals())
