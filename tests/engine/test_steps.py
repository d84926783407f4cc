"""Steps that nest, or that end in an exception, in a plain loop."""

import pytest
import torch

from tests.callbacks.test_training_loops import CallsSuper, Wrapper
from tests.helpers import adam, assert_same_weights, backward, make_loader, mlp, train_plainly


class Outer(torch.optim.SGD):
    """A full optimizer that hands its step to another."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.inner = adam(self.param_groups[0]["params"])

    def step(self, closure=None):
        return self.inner.step(closure)


def trained(case, make_optimizer):
    model = mlp()
    with case.make().attach(model):
        train_plainly(model, make_optimizer(model.parameters()), make_loader())
    return model


@pytest.mark.parametrize("nested", [Outer, lambda p: CallsSuper(p, lr=0.01), lambda p: Wrapper(adam(p))])
def test_nested_steps_act_once(case, nested):
    assert_same_weights(trained(case, nested), trained(case, adam))


def test_an_inner_optimizers_hooks_see_constrained_weights(case):
    model, seen = mlp(), []
    optimizer = Outer(model.parameters())
    for register in (optimizer.inner.register_step_pre_hook, optimizer.inner.register_step_post_hook):
        register(lambda *_: seen.append(case.readings(model)))
    case.make().attach(model)
    train_plainly(model, optimizer, make_loader())
    assert len(seen) == 10
    case.check(model, seen)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_step", [0, 2])
def test_an_exception_in_mid_step(case, error, failing_step):
    class Failing(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.sub_(0.1 * parameter.grad)
            if next(steps) == failing_step:
                raise error

    model, steps = mlp(), iter(range(99))
    constraint, optimizer = case.make().attach(model), Failing(model.parameters(), {})
    with pytest.raises(error):
        train_plainly(model, optimizer, make_loader())
    if failing_step == 0:  # Only hooks saw this step, and none fires on an exception.
        constraint.enforce()
    case.check(model)
    train_plainly(model, optimizer, make_loader())
    case.check(model)


def test_detaching_within_a_step(case):
    model, batch = mlp(), next(iter(make_loader()))
    constraint, optimizer = case.make().attach(model), torch.optim.SGD(model.parameters(), 50.0)
    optimizer.step(lambda: (backward(model, batch), constraint.detach()))
    assert max(case.readings(model)) > 1.5
