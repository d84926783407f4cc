from pathlib import Path

import pytest
import schedulefree
import torch
import transformers
import wandb

from lightning_lip import GradientPenalty, LipschitzMonitor, SpectralNormalization, TransformersCallback
from lightning_lip.engine.methods import WrappedMethod
from tests import wandb_files
from tests.callbacks.loops import Network, hugging_face_trainer, in_hugging_face, in_lightning
from tests.helpers import assert_same_layers, assert_same_weights, parametrized, svd_sigmas


def readings(trainer, key="lipschitz/sigma_max"):
    return {row["step"]: row[key] for row in trainer.state.log_history if key in row}


def saved(folder):
    trainer = hugging_face_trainer([], Network(seed=5))
    trainer._load_from_checkpoint(str(folder))
    return trainer.model


def test_gradient_clipping_and_accumulation_are_as_in_lightning(case):
    ours = in_hugging_face([case.make()], max_grad_norm=0.01, gradient_accumulation_steps=2)
    assert_same_weights(ours, in_lightning([case.make()], gradient_clip_val=0.01, accumulate_grad_batches=2), 1e-9)


@pytest.mark.parametrize(("interval", "steps"), [(None, [5, 10, 12]), (4, [4, 8, 12])])
def test_the_monitors_keys_join_the_logs_and_reach_wandb(interval, steps):
    wandb.teardown()
    monitor = LipschitzMonitor(every_n_batches=interval, example_input=(1, 20))
    trainer = hugging_face_trainer([monitor], logging_steps=5, report_to=["wandb"])
    trainer.train()
    wandb.finish()
    assert list(readings(trainer)) == list(readings(trainer, "lipschitz/upper_bound")) == steps
    assert readings(trainer)[12] == pytest.approx(max(svd_sigmas(trainer.model).values()), rel=1e-3)
    assert {5, 10} <= readings(trainer, "loss").keys()
    key = "train/lipschitz/sigma_max"
    assert {row["train/global_step"]: row[key] for row in wandb_files.history(".") if key in row} == readings(trainer)


@pytest.mark.parametrize("event", ["on_train_begin", "on_step_begin", "on_step_end", "on_log", "on_evaluate"])
def test_another_callbacks_edit_reaches_no_forward_pass_and_no_file(case, event):
    def edit(self, args, state, control, model, **_):
        if state.global_step % 6 == 0:
            model.net[2].weight.data.mul_(5)

    editor = type("Editor", (transformers.TrainerCallback,), {event: edit})()
    trainer = hugging_face_trainer([case.make()], callbacks=[editor], eval_strategy="epoch", logging_steps=6)
    seen = case.watch(trainer.model.net)
    trainer.train()
    assert len(seen) == 16
    case.check(trainer.model, seen)
    case.check(saved("runs/checkpoint-6"))


@pytest.mark.parametrize("method", ["evaluate", "predict", "save_model"])
def test_without_training_it_constrains_and_says_so(case, method):
    trainer = hugging_face_trainer([case.make()])
    seen = case.watch(trainer.model.net)
    with pytest.warns(UserWarning, match=r"changed 'net.0.weight'.* before (evaluating|saving)"):
        getattr(trainer, method)("final" if method == "save_model" else trainer.eval_dataset)
    case.check(saved("final") if method == "save_model" else trainer.model, seen)


def test_the_best_model_is_the_saved_one(case):
    options = {"eval_strategy": "epoch", "load_best_model_at_end": True, "greater_is_better": True}
    trainer = hugging_face_trainer([case.make()], metric_for_best_model="earliness", **options)
    trainer.compute_metrics = lambda _: {"earliness": -trainer.state.global_step}
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("-6")
    assert_same_weights(trainer.model, saved("runs/checkpoint-6"))


def test_a_schedule_free_optimizer_follows_torchs_parametrization():
    ours, theirs = Network(), Network()
    parametrized(theirs.net)
    for model, components in ((ours, [SpectralNormalization(exact=True)]), (theirs, [])):
        make = lambda parameters: schedulefree.AdamWScheduleFree(parameters, lr=0.03)  # noqa: E731
        hugging_face_trainer(components, model, make, eval_strategy="epoch").train()
    assert_same_layers(ours.net, theirs.net)


def test_it_may_be_added_later_and_leaves_no_hook(case):
    trainer = hugging_face_trainer([])
    trainer.add_callback(TransformersCallback(case.make()))
    trainer.train()
    assert_same_weights(trainer.model.net, in_lightning([case.make()]), 1e-9)
    assert not isinstance(vars(trainer.optimizer.optimizer).get("step"), WrappedMethod)


def test_an_exception_detaches_it(case):
    def fail(*_, **__):
        raise KeyError

    failing = type("Failing", (transformers.TrainerCallback,), {"on_step_end": fail})()
    trainer = hugging_face_trainer([case.make()], callbacks=[failing])
    with pytest.raises(KeyError):
        trainer.train()
    with case.make().attach(trainer.model):
        case.check(trainer.model)


def test_a_checkpoint_without_its_state_resumes_with_a_warning(case):
    in_hugging_face([], epochs=1)
    with pytest.warns(UserWarning, match=r"checkpoint-6.lightning_lip.pt holds no state of"):
        case.check(in_hugging_face([case.make()], resume=True))


def test_a_transformer_with_tied_embeddings_resumes_in_mid_epoch():
    def train(folder, **resume):
        transformers.set_seed(0)
        config = transformers.GPT2Config(vocab_size=30, n_positions=8, n_embd=12, n_layer=1, n_head=2)
        model, tokens = transformers.GPT2LMHeadModel(config).double(), torch.randint(30, (48, 8))
        arguments = transformers.TrainingArguments(
            folder, num_train_epochs=1, learning_rate=1e-3, save_steps=4, use_cpu=True, report_to=[]
        )
        callback, data = TransformersCallback(SpectralNormalization()), [{"input_ids": t, "labels": t} for t in tokens]
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train(**resume)
        return model

    unbroken = train("first")
    assert list(svd_sigmas(unbroken).values()) == pytest.approx([1] * 6, abs=0.02)
    assert Path("first/checkpoint-4/lightning_lip.pt").exists()
    assert_same_weights(train("second", resume_from_checkpoint="first/checkpoint-4"), unbroken)


@pytest.mark.parametrize("given", [(), ([SpectralNormalization()],), (SpectralNormalization,), (GradientPenalty(),)])
def test_it_says_what_it_takes(given):
    with pytest.raises(ValueError, match="takes constraints and monitors"):
        TransformersCallback(*given)


def test_flat_copies_of_the_weights_are_refused():
    trainer = hugging_face_trainer([SpectralNormalization()])
    # DeepSpeed itself needs another package, so only its flag is set, once the run is prepared.
    flag = lambda *_, **__: setattr(trainer, "is_deepspeed_enabled", True)  # noqa: E731
    trainer.callback_handler.callbacks[0].on_train_begin = flag
    with pytest.raises(ValueError, match="cannot run under DeepSpeed"):
        trainer.train()


def test_an_edit_in_a_later_callbacks_last_hook_is_mended():
    class Editor(transformers.TrainerCallback):
        def on_train_end(self, *_, model, **__):
            model.net[0].weight.data.mul_(3)

    trainer = hugging_face_trainer([SpectralNormalization()], callbacks=[Editor()])
    with pytest.warns(UserWarning, match="before training's end"):
        trainer.train()
    assert torch.linalg.matrix_norm(trainer.model.net[0].weight, 2).item() == pytest.approx(1, rel=0.01)


def test_ways_of_passing_it_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match=r"TransformersCallback\(SpectralNormalization"):
        hugging_face_trainer([], callbacks=[SpectralNormalization()])
    trainer = hugging_face_trainer([])
    trainer.add_callback(TransformersCallback(SpectralNormalization()))
    with pytest.raises(ValueError, match="After `add_callback`"):
        trainer.evaluate()
