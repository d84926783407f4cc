"""The manual's examples do what they say, in order within each page, and its links lead somewhere."""

import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import wandb

import lightning_lip
from tests.adapted import merged_sigmas, tuners
from tests.bounds.helpers import jacobian_norm
from tests.custom_layers import norms
from tests.helpers import make_trainer, svd_sigma, svd_sigmas

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
EXAMPLES = {
    name: re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)
    for name, path in PAGES.items()
}


def is_normalized(module, tolerance=0.02):
    return all(abs(sigma - 1) < tolerance for sigma in svd_sigmas(module).values())


def is_equal(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


def logs_in_a_fit(module_class, data, *names):
    trainer = make_trainer(max_epochs=1)
    trainer.fit(module_class(), data)
    return all(trainer.callback_metrics[f"lipschitz/penalty/{name}"] >= 0 for name in names)


def has_bounds_round(report, model, inputs):
    """The upper one lies above every sample's own slope."""
    slopes = [jacobian_norm(model, sample[None], 2) for sample in inputs]
    return 0 < report.lower_bound <= report.upper_bound < math.inf and max(slopes) <= report.upper_bound


def top_direction(weight):
    u, _, vh = torch.linalg.svd(weight.detach())
    return u[:, :1] @ vh[:1]


# For each example of each page, what must be true of its variables afterwards.
CLAIMS = {
    "README.md": [
        lambda v: is_normalized(v.model) and f"{v.trainer.callback_metrics['lipschitz/upper_bound']:.4f}" == "1.0000",
        lambda v: is_normalized(v.critic) and v.printed.count("lipschitz/sigma_max") == 2,
    ],
    "api.md": [
        lambda v: logs_in_a_fit(v.Classifier, v.data, "gradient", "spectral"),
        lambda v: logs_in_a_fit(v.Critic, v.data, "gradient"),
        lambda v: torch.isclose(v.for_the_critic, v.the_same) and v.gan.get_penalty("path_length").running_mean > 0,
    ],
    "bounds.md": [lambda v: has_bounds_round(v.report, v.model, v.images[:4]) and 0 <= v.certified <= 1],
    "certificates.md": [lambda v: is_normalized(v.model) and v.certified > 0.7],
    "extending.md": [
        lambda v: lightning_lip.audit(v.model, v.x).upper_bound == math.inf,
        lambda v: torch.allclose(v.model[0].weight.grad, 2 * v.excess * top_direction(v.model[0].weight), atol=1e-3),
    ],
    "fine-tuning.md": [
        lambda v: (
            merged_sigmas(v.model)
            == pytest.approx([1.1 * svd_sigma(tuner.base_layer.weight) for tuner in tuners(v.model)], rel=0.01)
            and len(v.rows) == 10
        )
    ],
    "layers.md": [
        lambda v: abs(svd_sigma(v.layer.weight / 16) - 1) < 1e-3,
        lambda v: norms(0.1 * v.ensemble.weight) == pytest.approx([1] * 4, rel=1e-3),
    ],
    "logging.md": [lambda v: len(v.monitor.history.bounds) == 2 and len(list(Path().glob("*.png"))) == 5],
    "loops.md": [
        lambda v: is_normalized(v.model) and [round(row["lipschitz/sigma_max"], 2) for row in v.rows] == [1, 1],
        lambda v: is_normalized(v.follower),
        lambda v: is_equal(v.resumed, v.model) and all(map(torch.equal, v.again.u.values(), v.constraint.u.values())),
        lambda v: is_normalized(v.network),
        lambda v: (
            is_normalized(v.trainer.model.transformer.h[0].mlp)
            and "lipschitz/sigma_max" in v.trainer.state.log_history[0]
            and Path("runs/checkpoint-4/lightning_lip.pt").exists()
        ),
        lambda v: v.penalty > 0.01 * sum(s**2 for s in svd_sigmas(v.critic).values()) and v.state["calls"] == 1,
    ],
    "migrating.md": [lambda v: torch.allclose(v.plain[0].weight, v.old[0].weight, atol=1e-6)],
}


@pytest.mark.parametrize("page", [name for name, examples in EXAMPLES.items() if examples])
def test_the_examples_do_what_the_page_says(page, capsys):
    wandb.teardown()  # W&B's service keeps the working directory in which it started.
    namespace = {"__name__": "example"}
    try:
        for example, claim in zip(EXAMPLES[page], CLAIMS[page], strict=True):
            exec(compile(example, page, "exec"), namespace)
            assert claim(SimpleNamespace(**namespace, printed=capsys.readouterr().out)), example
    finally:
        wandb.finish()
        wandb.teardown()


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text(encoding="utf-8")):
        target = PAGES[page].parent / (file or page)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_names_all_that_is_public():
    reference = PAGES["api.md"].read_text(encoding="utf-8")
    assert [name for name in (*lightning_lip.__all__, *lightning_lip.functional.__all__) if name not in reference] == []
