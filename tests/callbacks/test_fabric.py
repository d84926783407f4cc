import lightning as L
import pytest
import schedulefree
import torch
import torch.nn.functional as F
from lightning.fabric.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_lip import LipschitzMonitor, SpectralNormalization
from tests.callbacks.loops import BATCHES, in_fabric
from tests.helpers import (
    Regressor,
    adam,
    assert_same_layers,
    make_loader,
    make_trainer,
    mlp,
    parametrized,
    svd_sigmas,
    train_plainly,
)


def test_setup_constrains_at_once(case):
    model = mlp()
    L.Fabric(devices=1, callbacks=[case.make()]).setup(model)
    case.check(model)


def test_the_monitor_writes_to_fabrics_loggers():
    logger = TensorBoardLogger("logs")
    net = in_fabric([LipschitzMonitor(every_n_batches=6)], loggers=logger)
    events = EventAccumulator(logger.log_dir).Reload().Scalars("lipschitz/sigma/net/2/weight")
    assert [event.step for event in events] == [5, 11]
    assert events[-1].value == pytest.approx(svd_sigmas(net)["2.weight"], rel=1e-3)


@pytest.mark.parametrize("make", [SpectralNormalization, LipschitzMonitor])
def test_a_second_model_is_refused_unless_the_user_has_chosen(make):
    fabric = L.Fabric(devices=1, callbacks=[make()])
    first = fabric.setup(mlp())
    with pytest.raises(ValueError, match=r"already attached to another model.*attach\(model\)"):
        fabric.setup(mlp())
    generator, critic = mlp(seed=1), mlp(seed=2)
    fabric = L.Fabric(devices=1, callbacks=[make().attach(critic)])
    fabric.setup(generator), fabric.setup(critic)
    assert svd_sigmas(generator) == svd_sigmas(mlp(seed=1))
    assert svd_sigmas(critic) == pytest.approx(
        svd_sigmas(first.module if make is SpectralNormalization else mlp(seed=2)), rel=1e-3
    )


@pytest.mark.parametrize("make", [SpectralNormalization, LipschitzMonitor])
def test_setup_module_tells_no_callback_so_the_first_step_raises(make):
    fabric = L.Fabric(accelerator="cpu", callbacks=[make()])
    model = fabric.setup_module(mlp())
    optimizer = fabric.setup_optimizers(adam(model.parameters()))
    with pytest.raises(ValueError, match=r"`fabric.setup_module` does not.*attach\(model\)"):
        train_plainly(model, optimizer, make_loader())


def test_a_loop_may_call_the_trainers_hooks_with_its_own_arguments(case):
    constraint, net = case.make(), mlp()
    fabric = L.Fabric(accelerator="cpu", callbacks=[constraint, LipschitzMonitor()])
    model, optimizer = fabric.setup(net, adam(net.parameters()))
    for index, batch in enumerate(make_loader()):
        fabric.call("on_train_epoch_start")
        fabric.call("on_train_batch_start", batch, index)
        fabric.call("on_before_optimizer_step", optimizer)
        train_plainly(model, optimizer, [batch])
        fabric.call("on_train_batch_end", None, batch, index)
    case.check(net)
    constraint.detach()
    module = Regressor()
    make_trainer(constraint).fit(module, make_loader())
    case.check(module)


def test_a_schedule_free_optimizer_follows_torchs_parametrization():
    nets = mlp().double(), parametrized(mlp().double())
    for net, callbacks in zip(nets, ([SpectralNormalization(exact=True)], []), strict=True):
        fabric = L.Fabric(accelerator="cpu", callbacks=callbacks)
        model, optimizer = fabric.setup(net, schedulefree.AdamWScheduleFree(net.parameters(), lr=0.03))
        for _ in range(2):
            optimizer.train()
            train_plainly(model, optimizer, BATCHES)
            optimizer.eval()
    assert_same_layers(*nets)


def test_mixed_precision_and_a_compiled_model(case):
    net = mlp()
    fabric = L.Fabric(accelerator="cpu", precision="bf16-mixed", callbacks=[case.make()])
    model, optimizer = fabric.setup(torch.compile(net, backend="aot_eager"), adam(net.parameters()))
    for x, y in make_loader():
        optimizer.zero_grad()
        fabric.backward(F.mse_loss(model(x), y))
        optimizer.step()
        case.check(net)
