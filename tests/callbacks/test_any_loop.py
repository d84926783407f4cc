"""A plain loop, Fabric and Hugging Face's Trainer, beside Lightning's Trainer."""

from functools import partial

import pytest
from torch import nn

from lightning_lip import BatchNormCap, LipschitzMonitor, SpectralNormalization, WeightClipping
from tests.adapted import with_lora
from tests.callbacks.loops import in_fabric, in_hugging_face, in_lightning, in_plain_loop
from tests.custom_layers import mixed_network
from tests.helpers import assert_same_weights, mlp

LOOPS = {
    "plain": in_plain_loop,
    "plain, attached first": partial(in_plain_loop, attach_first=True),
    "fabric": in_fabric,
    "hugging face": in_hugging_face,
}
CONSTRAINTS = {
    "clipping": lambda: [WeightClipping(0.125)],
    "normalization": lambda: [SpectralNormalization()],
    "one vector": lambda: [SpectralNormalization(n_vectors=1)],
    "exact cap": lambda: [SpectralNormalization(0.9, mode="cap", exact=True)],
    "two": lambda: [SpectralNormalization(2.0, exclude="net.4"), WeightClipping(0.1, include="net.4")],
    "true maps": lambda: [SpectralNormalization({"*": 1.0, "net.4": 2.0}, blocks={"net.0": 2})],
    "relative": lambda: [SpectralNormalization(1.02, mode="cap", relative=True)],
    "lora": lambda: [SpectralNormalization(1.02, mode="cap", relative=True)],
    "batch norm": lambda: [BatchNormCap(0.8)],
}
NETWORKS = {
    "true maps": mixed_network,
    "relative": mixed_network,
    "lora": lambda seed=0: with_lora(mlp(seed=seed), ["0", "2"]),
    "batch norm": lambda seed=0: mlp(seed=seed).insert(1, nn.BatchNorm1d(40)),
}

pytestmark = [pytest.mark.parametrize("loop", LOOPS), pytest.mark.parametrize("constraints", CONSTRAINTS)]


def make(constraints):
    return [*CONSTRAINTS[constraints](), LipschitzMonitor(every_n_batches=4)]


def test_it_trains_and_reads_as_lightnings_trainer_does(loop, constraints):
    ours, theirs = make(constraints), make(constraints)
    build = NETWORKS.get(constraints, mlp)
    assert_same_weights(LOOPS[loop](ours, build=build), in_lightning(theirs, build), 1e-9)
    assert len(ours[-1].history.steps) == 3
    assert ours[-1].history.sigmas == {
        name: pytest.approx(row, abs=1e-9) for name, row in theirs[-1].history.sigmas.items()
    }


def test_it_resumes_to_the_weights_and_readings_of_an_unbroken_run(loop, constraints):
    resumed, unbroken = make(constraints), make(constraints)
    run = partial(LOOPS[loop], build=NETWORKS.get(constraints, mlp))
    run(make(constraints), epochs=1)
    assert_same_weights(run(resumed, resume=True), run(unbroken))
    assert resumed[-1].history == unbroken[-1].history
