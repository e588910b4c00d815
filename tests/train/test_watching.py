"""What a run tells of itself: its log, its lines, TensorBoard's events and Python's callbacks."""

import datetime
import os
import re
import signal
import statistics

import models
import parity
import pytest
import recipes
import torch
import transformers
from runs import HELD_OUT, OVERFITTED, OVERFITTING, Run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from terminal import Terminal

import overspill as osp

EIGHT_STEPS = OVERFITTING | {"max_steps": 8}


@pytest.fixture
def run(paced, tmp_path):
    held_out = models.write_rows(tmp_path / "held-out.jsonl", HELD_OUT)
    flags = EIGHT_STEPS | {"eval_data": held_out, "dtype": "f32", "no_shuffle": True}
    return Run(paced, tmp_path, "out", models.folder("llama"), OVERFITTED, **flags)


def events_in(folder):
    (path,) = folder.rglob("events.out.tfevents.*")
    return EventAccumulator(str(path.parent))


def scalars(events):
    tags = events.Reload().Tags()["scalars"]
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in tags}


def test_the_log_and_the_events_are_trainers(run, tmp_path):
    flags = {"logging_steps": 3, "logging_first_step": True, "report_to": "tensorboard"}
    flags |= {"eval_strategy": "steps", "eval_steps": 4, "eval_on_start": True}
    model, accuracies = models.load(models.folder("llama")), []

    def note_accuracy(module, _, inputs, outputs):
        labels = inputs["labels"][:, 1:]
        if module.training:
            right = outputs.logits[:, :-1].argmax(-1) == labels
            accuracies.append(right[labels >= 0].double().mean().item())

    model.register_forward_hook(note_accuracy, with_kwargs=True)
    theirs = {"use_cpu": True, "train_sampling_strategy": "sequential", "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path / "trainer", **theirs | EIGHT_STEPS | flags)
    transformers.Trainer(
        model, arguments, recipes.pad, train_dataset=OVERFITTED, eval_dataset=HELD_OUT
    ).train()

    said = run(**flags).stderr
    log = parity.read_log(run.output)
    assert [row["mean_token_accuracy"] for row in log] == pytest.approx(accuracies, rel=1e-12)
    assert max(accuracies) > 0
    for row in log:  # a row may gain a token of padding
        assert row["tokens_per_second"] * row["seconds"] == pytest.approx(row["tokens"], rel=0.1)
    assert re.findall(r"(?m)^step (\d+)/8", said) == ["1", "3", "6"]
    assert re.findall(r"Evaluation after step (\d+): loss", said) == ["0", "4", "8"]
    assert (run.output / "loss.svg").read_text().count("r='2.5' fill='#d9480f'") == 3

    ours, expected = (scalars(events_in(each)) for each in (run.output, tmp_path / "trainer"))
    for tag in ("train/loss", "train/grad_norm", "train/learning_rate", "eval/loss"):
        assert dict(ours[tag]) == pytest.approx(dict(expected[tag]), rel=1e-3), tag
    assert set(ours["train/epoch"]) < set(expected["train/epoch"])
    mean = statistics.mean(accuracies[3:6])
    assert ours["train/mean_token_accuracy"][-1] == (6, pytest.approx(mean))


@pytest.mark.quick
def test_events_after_a_resume_are_those_of_an_unbroken_run(run, tmp_path):
    run.flags |= {"report_to": "tensorboard", "logging_steps": 2, "eval_steps": 3, "save_steps": 5}
    run(output_dir=tmp_path / "unbroken", logging_dir=tmp_path / "shared")
    expected = scalars(events_in(tmp_path / "shared"))
    run(env={"BEFORE_PASS": "8 kill -9 $PPID"}, status=None)
    watching = events_in(run.output)
    assert [step for step, _ in scalars(watching)["train/loss"]] == [2, 4, 6]
    assert "checkpoint-5" in run(resume=True).stderr
    for seen in (scalars(watching), scalars(events_in(run.output))):
        assert seen | {"train/tokens_per_second": 0} == expected | {"train/tokens_per_second": 0}


def test_a_run_says_when_it_expects_to_end(run):
    said = run(max_steps=101, env={"BEFORE_PASS": "1 sleep 0.1", "TZ": "UTC"}).stderr
    (date, count, unit), *later = re.findall(r"Expected to end at (.*) UTC, in (\S+) (\w+)", said)
    left = float(count) * {"seconds": 1, "minutes": 60, "hours": 3600}[unit]
    assert left >= 10  # a hundred steps like the first
    assert len(later) == 2
    end = datetime.datetime.fromisoformat(date + "Z").timestamp()
    assert end == pytest.approx(1500000000 + left, abs=61 + left / 100)


# ---- A terminal that closes


@pytest.mark.quick
def test_a_closed_terminal_loses_no_step(run):
    flags = run.flags | {"max_steps": 10**6, "eval_steps": 2}
    with Terminal(run.overspill, *run.arguments, **flags) as terminal:
        while b"Evaluation after" not in terminal.seen:
            terminal.type(b"", until=(b"\n", b"\033[K"))
        assert b"evaluating [" in terminal.seen
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), terminal.ours)
        assert terminal.process.wait() == 1
    assert f"checkpoint-{len(run.log())}" in run.checkpoints()


def test_hangups_only_ask_and_nohup_ignores_them(run):
    twice = {"BEFORE_PASS": "3 kill -HUP $PPID; sleep 0.1; kill -HUP $PPID; kill -TERM $PPID"}
    assert "stopped after step 3" in run(env=twice, status=1).stderr
    assert run.checkpoints() == ["checkpoint-3"]
    run(resume=True, env={"BEFORE_PASS": f"2 kill -{signal.SIGHUP:d} $PPID"}, wrapper=["nohup"])
    assert len(run.log()) == 8


# ---- Callbacks


@pytest.mark.quick
@pytest.mark.parametrize("flags", [{}, {"lora_rank": 2, "lora_dropout": 0.2}], ids=["all", "lora"])
def test_callbacks_generate_evaluate_and_save_and_change_no_bit(open_engine, tmp_path, flags):
    flags = flags | OVERFITTING | {"max_steps": 4, "eval_steps": 2, "eval_on_start": True}
    flags |= {"load_best_model_at_end": True}
    plain, engine = (open_engine(models.folder("llama"), **flags) for _ in range(2))
    expected = plain.fit(OVERFITTED, tmp_path / "plain", eval_rows=HELD_OUT)
    out, heard, samples = tmp_path / "out", [], []

    def on_step(step):
        samples.append(engine.generate(HELD_OUT, max_new_tokens=3))
        engine.save_checkpoint(out, "mine")

    def on_evaluation(evaluation):
        heard.append(evaluation._asdict())
        assert engine.evaluate(HELD_OUT)["loss"] == evaluation.loss
        engine.save_pretrained(out / f"after-{engine.global_steps}")

    steps = engine.fit(
        OVERFITTED, out, eval_rows=HELD_OUT, callbacks=[on_step], on_evaluation=on_evaluation
    )
    assert [step[:5] for step in steps] == [step[:5] for step in expected]
    assert [step._asdict() | parity.UNTIMED for step in steps] == [
        row | parity.UNTIMED | {"skipped": False} for row in parity.read_log(out)
    ]
    assert heard == [
        row | {"is_best": row["step"] > 0} for row in parity.read_log(out, "eval.jsonl")
    ]
    assert samples[-1] == plain.generate(HELD_OUT, max_new_tokens=3) != samples[0]
    for folder in (out, out / "after-4"):
        theirs = parity.read_weights(tmp_path / "plain")
        torch.testing.assert_close(parity.read_weights(folder), theirs, rtol=0, atol=0)


def test_a_callback_cannot_change_the_run_or_its_files(open_engine, tmp_path):
    engine, out = open_engine(models.folder("llama"), max_steps=2), tmp_path / "out"

    def misuse(step):
        for call, *arguments in [
            (engine.train_batch, OVERFITTED),
            (engine.fit, OVERFITTED, tmp_path / "other"),
            (engine.load_checkpoint, out),
            (engine.set_parameter, "model.norm.weight", engine.get_parameter("model.norm.weight")),
            (engine.resize_token_embeddings, 999),
            (engine.free_optimizer_and_scheduler,),
            (lambda: engine.submit(HELD_OUT[0]).result(),),
            (engine.save_pretrained, out),
            (engine.save_checkpoint, out, f"checkpoint-{step.step}"),
            (engine.generate_file, HELD_OUT, out / "log.jsonl"),
        ]:
            with pytest.raises(osp.UsageError, match=r"during a run|cannot write"):
                call(*arguments)

    assert len(engine.fit(OVERFITTED, out, callbacks=[misuse])) == 2
