"""The best checkpoint, early stopping, and runs that are given another length."""

import json
import shutil

import models
import parity
import pytest
import recipes
import torch
import transformers
from command import errors_in
from runs import HELD_OUT, OVERFITTED, OVERFITTING, Run

BEST = {"load_best_model_at_end": True, "eval_steps": 2}


@pytest.fixture
def overfitting(overspill, tmp_path):
    def make(name="out", command=overspill, **flags):
        held_out = models.write_rows(tmp_path / "held-out.jsonl", HELD_OUT)
        flags = OVERFITTING | {"eval_data": held_out, "dtype": "f32", "no_shuffle": True} | flags
        return Run(command, tmp_path, name, models.folder("llama"), OVERFITTED, threads=1, **flags)

    return make


def scores(run):
    return parity.read_log(run.output, "eval.jsonl")


def best_step(run):
    return min(scores(run), key=lambda row: row["loss"])["step"]


def accuracy(prediction):
    counted = prediction.label_ids[:, 1:] >= 0
    right = prediction.predictions[:, :-1].argmax(-1) == prediction.label_ids[:, 1:]
    return {"mean_token_accuracy": right[counted].mean().item()}


@pytest.mark.parametrize(
    ("flags", "stopping"),
    [
        (
            {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "eval_on_start": True},
            (3, 0),
        ),
        ({"eval_strategy": "epoch", "save_strategy": "epoch", "eval_delay": 2}, (1, 0.3)),
        (
            {"eval_strategy": "steps", "logging_steps": 3, "save_strategy": "best"}
            | {"metric_for_best_model": "eval_mean_token_accuracy"},
            (2, 0),
        ),
    ],
    ids=["steps", "epochs", "accuracy"],
)
def test_the_choice_and_the_stop_are_trainers(overfitting, tmp_path, flags, stopping):
    flags = OVERFITTING | flags | {"load_best_model_at_end": True, "save_total_limit": 2}
    arguments = transformers.TrainingArguments(
        tmp_path / "trainer", use_cpu=True, train_sampling_strategy="sequential", **flags
    )
    trainer = transformers.Trainer(
        models.load(models.folder("llama")),
        arguments,
        data_collator=recipes.pad,
        train_dataset=OVERFITTED,
        eval_dataset=HELD_OUT,
        compute_metrics=accuracy,
        callbacks=[transformers.EarlyStoppingCallback(*stopping)],
    )
    trainer.train()
    last, best = trainer.state.global_step, trainer.state.best_global_step
    assert last < flags["max_steps"]

    run = overfitting(**flags)
    said = run(early_stopping_patience=stopping[0], early_stopping_threshold=stopping[1]).stderr
    assert f"Stopping early after step {last} " in said
    assert f"The best score came after step {best}:" in said
    theirs = [row for row in trainer.state.log_history if "eval_loss" in row]
    for ours, row in zip(scores(run), theirs, strict=True):
        assert (ours["step"], ours["epoch"]) == (row["step"], row["epoch"])
        assert ours["loss"] == pytest.approx(row["eval_loss"], rel=1e-4)
        assert ours["mean_token_accuracy"] == row["eval_mean_token_accuracy"]
    exported = recipes.Run([], recipes.weights_of(models.load(run.output)))
    chosen = recipes.Run([], recipes.weights_of(trainer.model))
    recipes.assert_same_run(exported, chosen, models.folder("llama"))
    assert {f"checkpoint-{best}", f"checkpoint-{last}"} <= set(run.checkpoints())
    assert len(run.checkpoints()) == 2


@pytest.mark.quick
@pytest.mark.parametrize(
    "flags", [{}, {"lora_rank": 8, "learning_rate": 0.05}], ids=["all", "lora"]
)
def test_the_best_outlives_the_limit_and_every_kill(overfitting, paced, flags):
    flags = flags | BEST | {"save_total_limit": 1, "early_stopping_patience": 3}
    unbroken = overfitting("unbroken", **flags)
    unbroken()
    best, last = best_step(unbroken), len(unbroken.log())
    assert best < last < OVERFITTING["max_steps"]
    assert set(unbroken.checkpoints()) == {f"checkpoint-{best}", f"checkpoint-{last}"}
    until_best = overfitting("until-best", **flags)
    until_best(max_steps=best, load_best_model_at_end=False)
    assert unbroken.weights() == until_best.weights()

    broken = overfitting(command=paced, save_steps=1, resume=True, **flags)
    kills = 0
    while broken(env={"BEFORE_PASS": "4 kill -9 $PPID"}, status=None).returncode:
        assert (kills := kills + 1) < last
    assert kills == (last - 1) // 3
    assert (broken.bits(), scores(broken)) == (unbroken.bits(), scores(unbroken))
    assert broken.checkpoints() == unbroken.checkpoints()


def test_a_run_that_stopped_early_is_done_until_it_is_given_more(overfitting):
    run = overfitting(early_stopping_patience=1, resume=True, **BEST)
    run()
    first, weights = len(run.log()), run.weights()
    assert "already finished" in run().stderr
    assert "finished with --load-best" in run(load_best_model_at_end=False, status=1).stderr
    assert "another metric" in run(metric_for_best_model="mean_token_accuracy", status=1).stderr
    run(early_stopping_patience=2)
    assert len(run.log()) == first + 2
    assert "extended" in run(early_stopping_patience=2, max_steps=99).stderr
    assert (len(run.log()), run.weights()) == (first + 6, weights)


def test_a_best_checkpoint_that_is_damaged_is_never_exported(overfitting):
    run = overfitting(early_stopping_patience=1, **BEST)
    run()
    for name in ("config.json", "model.safetensors"):
        (run.output / name).unlink()
    path = run.output / f"checkpoint-{best_step(run)}" / "master.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    (error,) = errors_in(run(resume=True, status=1).stderr)
    assert f"--load-best-model-at-end needs {path.parent}" in error
    assert not (run.output / "config.json").exists()
    run(resume=True, load_best_model_at_end=False)


def test_the_best_is_saved_elsewhere_if_the_folder_goes_during_the_export(open_engine, tmp_path):
    flags, out = OVERFITTING | BEST | {"early_stopping_patience": 1}, tmp_path / "out"
    open_engine(models.folder("llama"), **flags).fit(OVERFITTED, out, eval_rows=HELD_OUT)
    expected = (out / "model.safetensors").read_bytes()
    shutil.rmtree(out)

    def disturb(progress):
        if progress.activity == "saving" and (out / "log.jsonl").exists():
            shutil.rmtree(out)

    engine = open_engine(models.folder("llama"), progress=disturb, **flags)
    with pytest.raises(OSError, match="out-rescued"):
        engine.fit(OVERFITTED, out, eval_rows=HELD_OUT)
    (rescued,) = tmp_path.glob("out-rescued-*/model.safetensors")
    assert rescued.read_bytes() == expected


def test_other_held_out_rows_start_the_choice_anew(overfitting, tmp_path):
    run = overfitting(resume=True, **BEST)
    run(max_steps=20)
    harder = models.write_rows(tmp_path / "harder.jsonl", models.rows([20, 20], seed=5))
    said = run(max_steps=22, eval_data=harder).stderr
    assert "choice starts anew" in said
    assert "The best score came after step 22" in said


def test_ranks_choose_stop_and_extend_alike(overfitting, on):
    flags = BEST | {"early_stopping_patience": 2, "resume": True}
    alone = overfitting("alone", **flags)
    alone()
    ranks = overfitting(command=on(2), **flags, zero_stage=3)
    ranks.flags["per_device_train_batch_size"] //= 2
    ranks(max_steps=best_step(alone) + 2)
    assert "extended" in ranks().stderr
    for ours, row in zip(scores(ranks) + ranks.log(), scores(alone) + alone.log(), strict=True):
        assert ours == pytest.approx(row, rel=1e-3)
    both = (recipes.Run([], parity.read_weights(run.output)) for run in (ranks, alone))
    recipes.assert_same_run(*both, models.folder("llama"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"load_best_model_at_end": True}, "--load-best-model-at-end needs scores"),
        ({"early_stopping_patience": 1, "eval_steps": 1, "eval_strategy": "no"}, "needs scores"),
        (BEST | {"save_strategy": "no"}, "needs checkpoints"),
        ({"early_stopping_threshold": 0.1}, "needs --early-stopping-patience"),
    ],
)
def test_flags_that_could_not_be_obeyed_are_refused(overfitting, flags, words):
    run = overfitting()
    assert words in run(status=2, **flags).stderr
    assert not run.output.exists()


# ---- Another length


def test_an_extended_run_follows_the_new_schedule_as_in_pytorch(overspill, tmp_path):
    folder, rows = models.folder("llama"), models.rows([9, 14, 6, 11])
    flags = {"dtype": "f32", "no_shuffle": True, "warmup_ratio": 0.3, "max_grad_norm": 0}
    run = Run(overspill, tmp_path, "out", folder, rows, resume=True, **flags)
    run(num_train_epochs=2)
    assert "extended from 4 to 14 steps" in run(num_train_epochs=7).stderr

    model = models.load(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    short, long = (
        transformers.get_scheduler("linear", optimizer, warmup, steps).lr_lambdas[0]
        for warmup, steps in [(2, 4), (5, 14)]
    )
    log = []
    for step in range(14):
        rate = optimizer.param_groups[0]["lr"] = 1e-3 * (short if step < 4 else long)(step)
        loss, _ = parity.torch_gradients(model, rows[step % 2 * 2 :][:2])
        optimizer.step()
        log.append({"loss": loss, "learning_rate": rate})
    ours = recipes.Run(run.log(), parity.read_weights(run.output))
    recipes.assert_same_run(ours, recipes.Run(log, recipes.weights_of(model)), folder)
    assert "already finished" in run(max_steps=14).stderr
    assert "warmup_steps was 5" in run(max_steps=20, warmup_ratio=0.5, status=1).stderr


@pytest.mark.quick
def test_under_a_constant_rate_every_way_to_a_length_gives_its_bits(overspill, paced, tmp_path):
    held_out = models.write_rows(tmp_path / "held-out.jsonl", HELD_OUT)
    flags = {"lr_scheduler_type": "constant", "lora_rank": 2, "resume": True, "eval_data": held_out}
    direct, run = (Run(paced, tmp_path, name, **flags) for name in ("direct", "out"))
    direct(max_steps=7)
    run(max_steps=3)
    first = run.weights()
    run(max_steps=50, status=1, env={"BEFORE_PASS": "4 kill $PPID"})
    assert run.weights() == first
    assert "has taken 7 steps" in run(max_steps=6, status=1).stderr
    assert "shortened from 50 to 7 steps" in run(max_steps=7).stderr
    assert (run.bits(), scores(run)[-1]) == (direct.bits(), *scores(direct))
    assert json.loads((run.output / "overspill_record.json").read_text())["steps"] == 7


def test_extending_neither_trains_again_nor_replaces_the_users_edits(overspill, tmp_path):
    run = Run(overspill, tmp_path, max_steps=4, save_steps=3, resume=True)
    run()
    before, config = run.bits(), run.output / "generation_config.json"
    written = config.read_text()
    config.write_text('{"temperature": 0.5}')
    assert str(config) in run(max_steps=6, status=1).stderr
    config.write_text(written)
    shutil.rmtree(run.output / "checkpoint-4")
    assert "it finished after step 4" in run(max_steps=6, status=1).stderr
    assert "has taken 4 steps" in run(max_steps=3, status=1).stderr
    assert run.bits() == before
    assert "checkpoint-3\n" in run(max_steps=6, overwrite_output_dir=True).stderr
    assert len(run.log()) == 6
