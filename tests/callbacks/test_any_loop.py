"""A plain loop, Fabric and Hugging Face's Trainer, beside Lightning's Trainer."""

from functools import partial

import pytest

from lightning_lip import LipschitzMonitor, SpectralNormalization, WeightClipping
from tests.callbacks.loops import in_fabric, in_hugging_face, in_lightning, in_plain_loop
from tests.helpers import assert_same_weights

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
}

pytestmark = [pytest.mark.parametrize("loop", LOOPS), pytest.mark.parametrize("constraints", CONSTRAINTS)]


def make(constraints):
    return [*CONSTRAINTS[constraints](), LipschitzMonitor(every_n_batches=4)]


def test_it_trains_and_reads_as_lightnings_trainer_does(loop, constraints):
    ours, theirs = make(constraints), make(constraints)
    assert_same_weights(LOOPS[loop](ours), in_lightning(theirs), 1e-9)
    assert len(ours[-1].history.steps) == 3
    assert ours[-1].history.sigmas == {
        name: pytest.approx(row, abs=1e-9) for name, row in theirs[-1].history.sigmas.items()
    }


def test_it_resumes_to_the_weights_and_readings_of_an_unbroken_run(loop, constraints):
    resumed, unbroken = make(constraints), make(constraints)
    LOOPS[loop](make(constraints), epochs=1)
    assert_same_weights(LOOPS[loop](resumed, resume=True), LOOPS[loop](unbroken))
    assert resumed[-1].history == unbroken[-1].history
