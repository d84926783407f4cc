"""Pins each private name of torch and Lightning that `internals.py` uses.

`shard_offsets` and `uses_local_sgd` are pinned in `tests/distributed`, which has the ranks for them,
and `wandb_key` in `tests/reporting`, which has the runs.
"""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelPruning
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn.utils import prune

from lightning_lip.internals import of_lightning, of_torch
from tests.helpers import Regressor, make_loader, make_trainer


def test_the_loops_counters_are_those_of_self_log():
    seen, sent = [], []

    class Reader(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            assert self in of_lightning.callbacks(trainer)
            module.log("value", 1.0)
            seen.append((of_lightning.logger_step(trainer), of_lightning.is_accumulating(trainer)))

    class Logger(CSVLogger):
        def log_metrics(self, metrics, step=None):
            sent.append(step)

    options = {"logger": Logger("."), "log_every_n_steps": 1, "accumulate_grad_batches": 2, "max_epochs": 1}
    make_trainer(Reader(), **options).fit(Regressor(), make_loader())
    assert seen == [(0, True), (0, False), (1, True), (1, False), (2, False)]
    assert sent == [0, 1, 2]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "hook", [nn.utils.spectral_norm, nn.utils.weight_norm, lambda m: prune.l1_unstructured(m, "weight", 3)]
)
def test_hooked_weights_are_those_of_the_forward_pass(hook):
    layer = hook(nn.Linear(4, 3, bias=False)).eval()
    torch.testing.assert_close(of_torch.hooked_weights(layer)["weight"]().T, layer(torch.eye(4)))


def test_tensors_to_prune():
    chosen = [(nn.Linear(2, 2), "weight")]
    assert of_lightning.tensors_to_prune(ModelPruning("l1_unstructured", chosen)) == chosen


def test_edits_of_many_tensors_are_made_and_counted():
    tensors = [torch.zeros(2), torch.zeros(3)]
    before = of_torch.edit_counts(tensors)
    of_torch.copy_all_(tensors, [torch.tensor([-3.0, 0.5]), torch.full((3,), 2.0)])
    of_torch.clamp_all_(tensors, 1.0)
    assert torch.cat(tensors).tolist() == [-1, 0.5, 1, 1, 1]
    assert all(map(int.__gt__, of_torch.edit_counts(tensors), before))
