"""How good the samples are, and what each penalty has done to its network."""

import torch
from torch import Tensor

from lightning_lip.functional import gradient_penalty
from recipes.patchgan.model import PatchGAN
from recipes.sngan.quality import digit_classifier, frechet_distance

_SAMPLES, _SLOPES_MEASURED = 2000, 500


def _path_length_spread(model: PatchGAN, labels: Tensor) -> float:
    """The standard deviation of ‖Jᵀy‖ over its mean, which no rescaling of the latents changes."""
    latents = model.latents(labels).detach().requires_grad_()
    with torch.enable_grad():
        images = model.generator.synthesis(latents)
    lengths = torch.autograd.grad(images, latents, torch.randn_like(images))[0].flatten(1).norm(dim=1)
    return float(lengths.std() / lengths.mean())


@torch.no_grad()
def evaluate(model: PatchGAN, real: Tensor, labels: Tensor) -> dict[str, float]:
    real, labels = real[:_SAMPLES], labels[:_SAMPLES]
    fake = model.eval().generator.synthesis(model.latents(labels))
    points, classes = real[:_SLOPES_MEASURED].to(fake), labels[:_SLOPES_MEASURED].to(fake.device)
    return {
        "Fréchet distance": frechet_distance(fake, real),
        "Of the class asked for": float((digit_classifier()(fake.float().cpu()).argmax(1) == labels).float().mean()),
        "Critic's g²": float(
            gradient_penalty(model.critic, points, form="zero_centered", reduce="sum", args=[classes])
        ),
        "Spread of path lengths": _path_length_spread(model, classes),
    }
