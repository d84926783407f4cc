"""The same training in each loop, in float64. Each can stop at a checkpoint, and resume from it."""

import lightning as L
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from lightning_lip import TransformersCallback
from tests.helpers import Regressor, backward, doubles, make_trainer, mlp

BATCHES = list(doubles(batches=6))


def optimizer_for(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1)


class Network(nn.Module):
    """It has the `Regressor`'s names, and returns a loss, as Hugging Face's Trainer expects."""

    def __init__(self, seed=0, build=mlp):
        super().__init__()
        self.net = build(seed=seed).double()

    def forward(self, x, labels=None):
        outputs = self.net(x)
        return outputs if labels is None else {"loss": F.mse_loss(outputs, labels), "logits": outputs}


def in_lightning(components, build=mlp, **options):
    model = Regressor(build().double(), optimizer_for)
    make_trainer(*components, precision="64-true", accelerator="cpu", **options).fit(model, doubles(batches=6))
    return model.net


def in_plain_loop(components, epochs=2, resume=False, attach_first=False, build=mlp):
    model = Network(resume, build)
    optimizer = optimizer_for(model.parameters())
    parts = [model, optimizer, *components]
    for component in components if attach_first else ():
        component.attach(model)
    for part, state in zip(parts, torch.load("plain.pt"), strict=True) if resume else ():
        part.load_state_dict(state)
    for component in () if attach_first else components:
        component.attach(model)
    for batch in BATCHES * (epochs - resume):
        optimizer.zero_grad()
        backward(model, batch)
        optimizer.step()
    torch.save([part.state_dict() for part in parts], "plain.pt")
    return model.net


def in_fabric(components, epochs=2, resume=False, build=mlp, **options):
    """Not with `precision="64-true"`, under which Fabric rounds the outputs to float32."""
    fabric, network = (
        L.Fabric(accelerator="cpu", callbacks=list(components), **options),
        Network(resume, build),
    )
    model, optimizer = fabric.setup(network, optimizer_for(network.parameters()))
    state = {"model": model, "optimizer": optimizer, **{component.state_key: component for component in components}}
    if resume:
        fabric.load("fabric.ckpt", state)
    for x, y in BATCHES * (epochs - resume):
        optimizer.zero_grad()
        fabric.backward(F.mse_loss(model(x), y))
        optimizer.step()
    fabric.save("fabric.ckpt", state)
    return network.net


def hugging_face_trainer(components, model=None, make_optimizer=optimizer_for, callbacks=(), **options):
    model = model or Network()
    defaults = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 8,
        "train_sampling_strategy": "sequential",
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "save_strategy": "epoch",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }
    samples = [{"x": x, "labels": y} for x, y in doubles(batches=6).dataset]
    return transformers.Trainer(
        model,
        transformers.TrainingArguments("runs", **{**defaults, **options}),
        train_dataset=samples,
        eval_dataset=samples[:16],
        optimizers=(make_optimizer(model.parameters()), None),
        callbacks=[*callbacks, *([TransformersCallback(*components)] if components else [])],
    )


def in_hugging_face(components, epochs=2, resume=False, build=mlp, **options):
    trainer = hugging_face_trainer(components, Network(resume, build), num_train_epochs=epochs, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.model.net
