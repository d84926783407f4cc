"""What an attached model, its copies, its optimizers and other models are left with."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim import optimizer as torch_optimizer

from lightning_lip import LipschitzMonitor, SpectralNormalization, WeightClipping
from tests.helpers import adam, assert_same_weights, make_loader, mlp, train_plainly

COMPONENTS = {
    "clipping": lambda: WeightClipping(0.1),
    "normalization": SpectralNormalization,
    "operator": lambda: SpectralNormalization(conv="operator"),
    "monitor": lambda: LipschitzMonitor(every_n_batches=1, conv="operator"),
}


@pytest.fixture(params=COMPONENTS)
def make(request):
    gc.collect()
    return COMPONENTS[request.param]


def network(last=lambda: nn.Linear(15, 3)):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(2, 3, 3), nn.Flatten(), last())


def train(model, optimizer=None):
    train_plainly(model, optimizer or adam(model.parameters()), make_loader((2, 7)))
    return model


def hooks(model, optimizer):
    of_model = [hook for layer in model.modules() for hook in layer._forward_pre_hooks]
    of_weights = [hook for parameter in model.parameters() for hook in parameter._post_accumulate_grad_hooks or ()]
    of_optimizer = [*optimizer._optimizer_step_pre_hooks, *optimizer._optimizer_step_post_hooks]
    wrapped = vars(optimizer).keys() & {"step"}
    return [*of_model, *of_weights, *of_optimizer, *wrapped, *torch_optimizer._global_optimizer_pre_hooks]


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"lightning_lip" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_a_plain_model(make, duplicate):
    model, reference = network(), network()
    make().attach(model)
    duplicated = duplicate(train(model))
    assert vars(duplicated).keys() == vars(reference).keys()
    reference.load_state_dict(model.state_dict())
    assert_same_weights(train(duplicated), train(reference))


def test_a_copy_of_the_component_or_the_optimizer_is_detached(make):
    model = network()
    component, optimizer = make().attach(model), adam(model.parameters())
    train(model, optimizer)
    duplicate, other_optimizer = pickle.loads(pickle.dumps((component, optimizer)))
    assert "step" not in vars(other_optimizer)
    other, reference = network(), network()
    duplicate.attach(other), make().attach(reference)
    assert_same_weights(train(other), train(reference))


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_dropped_model_is_freed(make, is_kept, is_lazy):
    before = len(torch_optimizer._global_optimizer_pre_hooks)
    model = network(lambda: nn.LazyLinear(3)) if is_lazy else network()
    component = make().attach(model)
    references = [weakref.ref(part) for part in (train(model), model[0], model[0].weight, model[2].weight)]
    references += [] if is_kept else [weakref.ref(component)]
    component = component if is_kept else None
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)
    assert len(torch_optimizer._global_optimizer_pre_hooks) == before


def test_a_model_that_keeps_its_own_constraint_is_freed_too(make):
    model = network()
    model.component = make().attach(model)
    reference = weakref.ref(train(model)[0].weight)
    del model
    gc.collect(), gc.collect()
    assert reference() is None


def test_a_dropped_optimizer_is_freed(make):
    model = network()
    make().attach(model)
    optimizer = adam(model.parameters())
    reference = weakref.ref(optimizer)
    train(model, optimizer)
    del optimizer
    gc.collect()
    assert reference() is None


def test_a_model_may_be_collected_within_another_ones_step(make):
    models, other = [network()], network()
    make().attach(models[0])
    later = [lambda *_: models.clear(), lambda *_: None]
    handles = [torch_optimizer.register_optimizer_step_pre_hook(hook) for hook in later]
    try:
        train(other)
    finally:
        for handle in handles:
            handle.remove()
    assert_same_weights(other, train(network()))


def test_detach_leaves_no_hook_and_training_is_plain_again(make):
    model, reference = network(), network()
    with make().attach(model):
        pass
    optimizer = adam(model.parameters())
    before = hooks(model, optimizer)
    with make().attach(model):
        train(model, optimizer)
        assert hooks(model, optimizer) != before
    assert hooks(model, optimizer) == before
    reference.load_state_dict(model.state_dict())
    assert_same_weights(train(model), train(reference))


def test_attaching_again_goes_on_as_if_it_had_stayed(make):
    model, reference = network(), network()
    component = make().attach(model)
    make().attach(reference)
    train(model), train(reference)
    component.detach()
    component.attach(model)
    assert_same_weights(train(model), train(reference))


def test_other_optimizers_are_unaffected(make):
    reference, model, other = train(network()), network(), network()
    optimizer = adam(other.parameters())
    make().attach(model)
    train(model), train(other, optimizer)
    assert_same_weights(other, reference)
    assert hooks(other, optimizer) == list(torch_optimizer._global_optimizer_pre_hooks)


def test_a_container_that_nobody_keeps(case):
    first, second = mlp(), mlp(seed=1)
    constraint = case.make().attach(nn.ModuleList([first, second]))
    del second
    constraint.load_state_dict(case.make().state_dict())
    train_plainly(first, adam(first.parameters()), make_loader())
    case.check(first)
