"""What must not change a run's result: evaluating, packing, and steps that are skipped."""

import math

import models
import parity
import pytest
from runs import Run
from safetensors.torch import load_file, save_file


@pytest.mark.parametrize("eval_steps", [2, 0.3])
def test_evaluating_changes_no_bit(overspill, tmp_path, eval_steps):
    held_out = models.write_rows(tmp_path / "held-out.jsonl", models.rows([100, 3, 41], seed=1))
    plain, scored = (Run(overspill, tmp_path, name, max_steps=5) for name in ("plain", "scored"))
    plain()
    scored(eval_data=held_out, eval_steps=eval_steps)
    assert scored.bits() == plain.bits()
    rows = parity.read_log(scored.output, "eval.jsonl")
    assert [row["step"] for row in rows] == [2, 4, 5]


def test_evaluation_scores_the_weights_after_the_step(overspill, tmp_path):
    rows = models.rows([100, 3, 41], seed=1)
    run = Run(overspill, tmp_path, max_steps=2, dtype="f32")
    run(eval_data=models.write_rows(tmp_path / "held-out.jsonl", rows))
    expected, tokens = parity.mean_loss(models.load(run.output), rows)
    (scored,) = parity.read_log(run.output, "eval.jsonl")
    assert (scored["loss"], scored["tokens"]) == (pytest.approx(expected.item(), rel=1e-5), tokens)


def test_packed_rows_equal_unpacked_ones(overspill, tmp_path):
    rows = parity.mask_prompts(models.rows([9, 30, 20, 40, 5, 17, 25, 12, 26, 3, 50, 7]))
    flags = {"rows": rows, "no_shuffle": True, "num_train_epochs": 2, "max_length": 64}
    packed, unpacked = (Run(overspill, tmp_path, name, **flags) for name in ("packed", "unpacked"))
    packed(packing=True, per_device_train_batch_size=2)
    unpacked(per_device_train_batch_size=6)
    assert packed.bits() == unpacked.bits()


def test_each_epoch_takes_every_row_once_in_its_own_order(overspill, tmp_path):
    run = Run(overspill, tmp_path, rows=models.rows(range(2, 15)), per_device_train_batch_size=1)
    run(num_train_epochs=3)
    counts = [row["tokens"] for row in run.log()]
    epochs = {tuple(counts[start : start + 13]) for start in (0, 13, 26)}
    assert [sorted(epoch) for epoch in epochs] == [list(range(1, 14))] * 3


GOOD, BAD = [{"input_ids": [7, 8, 9, 10]}, {"input_ids": [9, 3, 4]}], {"input_ids": [7, 5, 9, 3]}


@pytest.fixture
def poisoned(tmp_path):
    """A model in which token 5 makes everything after it NaN."""
    folder = models.copy(models.folder("llama"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][5, 0] = math.inf
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "flags", [{"dtype": "f32"}, {}, {"optim": "adamw_8bit"}, {"lora_rank": 2}], ids=str
)
def test_a_step_that_is_not_finite_touches_nothing(overspill, tmp_path, poisoned, flags):
    flags = flags | {"per_device_train_batch_size": 1, "num_train_epochs": 1, "no_shuffle": True}
    flags |= {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 4, "weight_decay": 0.1}
    clean = Run(overspill, tmp_path, "clean", poisoned, GOOD * 2, **flags)
    rows = [BAD, *GOOD, BAD, BAD, *GOOD, BAD]
    skipping = Run(overspill, tmp_path, "skipping", poisoned, rows, save_steps=1, **flags)
    clean()
    skipping(save_total_limit=0)
    assert [row["grad_norm"] is None for row in skipping.log()] == [row is BAD for row in rows]
    assert skipping.weights() == clean.weights()
    for step in range(2, len(rows)):  # the first was saved before any update
        (skipping.output / f"checkpoint-{step}").rename(tmp_path / f"checkpoint-{step}")
    skipping.again()
    assert skipping.weights() == clean.weights()


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
def test_endless_skipping_ends_the_run(overspill, tmp_path, poisoned, dtype):
    run = Run(overspill, tmp_path, "out", poisoned, [BAD], max_steps=100, dtype=dtype)
    assert "the gradients" in run(status=1).stderr
    assert 10 <= len(run.log()) < 30
    assert not (run.output / "config.json").exists()


@pytest.mark.parametrize("flags", [{}, {"dtype": "f16"}, {"lora_rank": 2}], ids=str)
def test_a_short_run_that_skips_every_step_fails(overspill, tmp_path, poisoned, flags):
    run = Run(overspill, tmp_path, "out", poisoned, [BAD], max_steps=3, save_steps=2, **flags)
    for more in ({}, {"resume": True}):
        assert "every step was skipped" in run(status=1, **more).stderr
        assert len(run.log()) == 3
        assert not list(run.output.glob("*.safetensors"))


def test_a_max_length_beyond_the_context_is_lowered_aloud(overspill, tmp_path):
    run = Run(overspill, tmp_path, rows=models.rows([300]), max_steps=1, max_length=4096)
    assert "lowered to the model's context, 256 tokens" in run().stderr
    assert run.log()[0]["tokens"] == 255
