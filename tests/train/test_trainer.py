"""Training without a DeepSpeed configuration, against transformers' Trainer."""

import xml.etree.ElementTree

import models
import parity
import pytest
import recipes
import torch
import transformers

SCHEDULES = [
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
]
# Uneven lengths tell a mean over tokens from a mean of means; 23 rows leave short last steps.
ROWS = models.rows([3 + 7 * i % 19 for i in range(23)])
TEN_STEPS = {"max_steps": 10, "learning_rate": 2e-3, "per_device_train_batch_size": 4}
# Without rotation a key's bias has no gradient, and a larger epsilon keeps Adam off its noise.
RECIPES = {
    "defaults": ("llama", {}),
    "exempt from decay": ("bloom", TEN_STEPS | {"weight_decay": 0.5, "adam_epsilon": 1e-4}),
    "accumulated": (
        "llama",
        TEN_STEPS | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3},
    ),
    "part of an epoch": (
        "qwen3",
        {"num_train_epochs": 2.4, "per_device_train_batch_size": 6, "warmup_steps": 0.25}
        | {"learning_rate": 1e-3, "weight_decay": 0.5, "optim": "adamw_torch_fused"},
    ),
    "unclipped": (
        "gpt2",
        TEN_STEPS
        | {"max_grad_norm": 0, "adam_beta1": 0.7, "adam_beta2": 0.9, "adam_epsilon": 1e-4},
    ),
} | {
    name: ("llama", TEN_STEPS | {"lr_scheduler_type": name, "warmup_steps": 3})
    for name in SCHEDULES
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_matches_trainer(overspill, tmp_path, name):
    family, flags = RECIPES[name]
    model = models.folder(family)
    theirs = recipes.run_trainer(model, ROWS, tmp_path, **flags)
    ours = recipes.run_overspill(overspill, model, ROWS, tmp_path, dtype="f32", **flags)
    recipes.assert_same_run(ours, theirs, model)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(
    ("warmup", "steps"), [(0, 1), (0, 17), (1, 17), (5, 17), (16, 17), (30, 9)]
)
def test_schedules_match_transformers(build, name, warmup, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-4)
    scheduler = transformers.get_scheduler(name, optimizer, warmup, steps)
    flags = {"learning_rate": 3e-4, "warmup_steps": warmup, "max_steps": steps}
    _, rows = recipes.follow(build, [0] * steps, lr_scheduler_type=name, **flags)
    assert len(rows) == steps
    for row in rows:
        assert row["learning_rate"] == pytest.approx(scheduler.get_last_lr()[0], rel=1e-12)
        optimizer.step()
        scheduler.step()


@pytest.mark.quick
def test_defaults_are_trainers(build, tmp_path):
    recipe, _ = recipes.follow(build, [], rows=100)
    theirs = transformers.TrainingArguments(tmp_path, use_cpu=True)
    names = "learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm seed"
    for name in [*names.split(), "num_train_epochs", "lr_scheduler_type", "train_batch_size"]:
        assert recipe[name] == getattr(theirs, name), name


def test_evaluations_are_logged_and_charted(overspill, tmp_path):
    model = models.folder("llama")
    held_out = models.rows([9, 4, 15], seed=1)
    flags = {"eval_data": models.write_rows(tmp_path / "eval.jsonl", held_out), "eval_steps": 4}
    recipes.run_overspill(overspill, model, ROWS, tmp_path, dtype="f32", **TEN_STEPS, **flags)
    scores = parity.read_log(tmp_path / "ours", "eval.jsonl")
    assert [score["step"] for score in scores] == [4, 8, 10]
    loss = models.load(tmp_path / "ours")(**recipes.pad(held_out)).loss.item()
    assert scores[-1]["loss"] == pytest.approx(loss, rel=1e-4)
    chart = xml.etree.ElementTree.parse(tmp_path / "ours/loss.svg")
    lines = [line.get("points").split() for line in chart.findall(".//{*}polyline")]
    assert [len(points) for points in lines] == [10, 3, 10]
