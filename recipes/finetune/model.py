"""The language model, and what fine-tuning did to it."""

from typing import Any

import peft
import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D
from typing_extensions import override

from lightning_lip import LayerSpectralNorm

_WARM_UP_STEPS = 20


class LanguageModel(LightningModule):
    """A causal model from Hugging Face.

    Args:
        pretrained: Its name, or its folder.
        learning_rate: Adam's, after a warm-up.
        lora_rank: With one, only LoRA adapters on the linear layers are trained.
    """

    def __init__(self, pretrained: str, learning_rate: float = 5e-3, lora_rank: int | None = None) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        net: Any = AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
        if lora_rank:
            is_transposed = any(isinstance(layer, Conv1D) for layer in net.modules())
            config = peft.LoraConfig(
                r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear", fan_in_fan_out=is_transposed
            )
            net = peft.get_peft_model(net, config)
        self.net = net.train()
        self._pretrained_sigmas = self._sigmas()

    def _sigmas(self) -> Tensor:
        return torch.stack([sigma.cpu() for sigma in LayerSpectralNorm(sync_on_compute=False)(self.net).values()])

    def growths(self) -> Tensor:
        """Each σ₁ over the pretrained one."""
        return self._sigmas() / self._pretrained_sigmas

    @override
    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], self.learning_rate, fused=True)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / _WARM_UP_STEPS, total_iters=_WARM_UP_STEPS)
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]

    @override
    def forward(self, tokens: Tensor) -> Tensor:
        loss: Tensor = self.net(tokens, labels=tokens).loss
        return loss

    @override
    def training_step(self, tokens: Tensor) -> Tensor:
        loss: Tensor = self(tokens)
        self.log("loss", loss, prog_bar=True)
        return loss

    @override
    def validation_step(self, tokens: Tensor) -> None:
        self.log("val_loss", self(tokens), prog_bar=True, sync_dist=True)
