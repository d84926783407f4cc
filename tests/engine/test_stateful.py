"""Random mixes of all that can happen to an attached model, with every weight checked after each."""

import copy
import io

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from torch import nn

from lightning_lip import SpectralNormalization, WeightClipping
from tests.helpers import backward, largest_entry, make_loader, mlp, svd_sigmas

BATCHES = list(make_loader((12,), batches=3))
OPTIMIZERS = [
    lambda parameters: torch.optim.Adam(parameters, lr=0.003),
    lambda parameters: torch.optim.AdamW(parameters, lr=0.003, weight_decay=5.0, fused=True),
    lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9),
]
EDITS = [
    lambda weight: weight.mul_(7),
    lambda weight: weight.data.mul_(0.1),
    lambda weight: weight.data.mul_(0.95),
    lambda weight: weight.mul_(torch.rand_like(weight) > 0.3),
    lambda weight: weight.data.normal_(),
    lambda weight: weight.data[0, :1].add_(3.0),
    lambda weight: weight.data.copy_(weight.flip(0)),
    lambda weight: weight.lerp_(torch.randn_like(weight), 0.02),
]
layers = st.sampled_from([0, 2, 4])

# Each constraint, the name of its limit, and how near the limit it must keep σ₁.
KINDS = {
    "clipping": (lambda: WeightClipping(1.0), "value", None),
    "exact": (lambda: SpectralNormalization(exact=True), "target", 1e-5),
    "estimated": (SpectralNormalization, "target", 0.02),
    "cap": (lambda: SpectralNormalization(mode="cap", exact=True), "target", 1e-5),
}


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Training(RuleBasedStateMachine):
    def __init__(self, kind):
        super().__init__()
        self.kind, (self.make, self.limit, self.tolerance) = kind, KINDS[kind]
        self.model = mlp(12, 20, 16, 3)
        self.constraint = self.make().attach(self.model)
        self.new_optimizer(OPTIMIZERS[0], 0)
        self.save()

    @rule(batch=st.sampled_from(BATCHES), times=st.integers(1, 2))
    def step(self, batch, times):
        self.model.zero_grad()
        backward(self.model, batch)
        for _ in range(times):
            self.optimizer.step()

    @rule(make=st.sampled_from(OPTIMIZERS), first=layers)
    def new_optimizer(self, make, first):
        self.optimizer, self.first = make(self.model[first:].parameters()), first

    @rule(edit=st.sampled_from(EDITS), layer=layers, leaves_it_to_a_step=st.booleans())
    def edit(self, edit, layer, leaves_it_to_a_step):
        with torch.no_grad():
            edit(self.model[layer].weight)
        if leaves_it_to_a_step and layer >= self.first:
            self.step(BATCHES[0], 1)
        else:
            self.constraint.enforce()

    @rule(layer=layers)
    def replace_a_layer(self, layer):
        self.model[layer] = nn.Linear(*self.model[layer].weight.shape[::-1])
        self.new_optimizer(OPTIMIZERS[0], 0)
        self.step(BATCHES[0], 1)

    @rule(limit=st.sampled_from([0.2, 1.0, 3.0]))
    def change_the_limit(self, limit):
        setattr(self.constraint, self.limit, limit)

    @rule()
    def save(self):
        self.saved = through_a_file([self.model.state_dict(), self.constraint.state_dict()])

    @rule(parts=st.sampled_from([(0,), (1,), (0, 1), (1, 0)]))
    def load(self, parts):
        for part in parts:
            (self.model, self.constraint)[part].load_state_dict(self.saved[part])
        self.constraint.enforce()

    @rule()
    def resume_in_a_copy(self):
        self.save()
        self.constraint.detach()
        self.model, self.constraint = copy.deepcopy(self.model), self.make()
        self.constraint.load_state_dict(self.saved[1])
        self.constraint.attach(self.model)
        torch.testing.assert_close(self.model.state_dict(), self.saved[0], rtol=0, atol=0)
        self.new_optimizer(OPTIMIZERS[0], 0)

    @invariant()
    def every_weight_holds(self):
        limit = getattr(self.constraint, self.limit)
        if self.kind == "clipping":
            assert largest_entry(self.model) <= limit
            return
        for name, sigma in svd_sigmas(self.model).items():
            assert sigma <= limit * (1 + self.tolerance), name
            assert self.kind == "cap" or sigma >= limit * (1 - self.tolerance), name

    def teardown(self):
        self.constraint.detach()


@pytest.mark.filterwarnings("ignore:.*keeps changing outside")
@pytest.mark.parametrize("kind", KINDS)
def test_every_weight_holds_whatever_happens(kind):
    options = settings(max_examples=25, stateful_step_count=25, derandomize=True, database=None, deadline=None)
    run_state_machine_as_test(lambda: Training(kind), settings=options)
