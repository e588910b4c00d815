"""A command written for Trainer: each of its flags is obeyed, not needed, or refused by name."""

import dataclasses
import enum
import json
import logging

import models
import parity
import pytest
import transformers
import trl

ROWS = models.rows([5, 9, 7, 12])
FIELDS = {field.name: field for field in dataclasses.fields(trl.SFTConfig)}


@pytest.fixture(scope="module")
def plan(overspill, tmp_path_factory):
    data = models.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)

    def run(*words, status=0):
        model = models.folder("llama")
        return overspill("train", model, "--data", data, "--dry-run", *words, status=status)

    return run


def test_no_field_is_unknown(overspill):
    assert set(FIELDS) > {each.name for each in dataclasses.fields(transformers.TrainingArguments)}
    negations = [f"no_{name}" for name, field in FIELDS.items() if field.default is True]
    for name in [*FIELDS, *negations]:
        assert "unknown" not in overspill("train", f"--{name}=1", status=2).stderr


def test_every_default_is_accepted(plan):
    words = []
    for name, field in FIELDS.items():
        value = field.default.value if isinstance(field.default, enum.Enum) else field.default
        # TRL's default trains on all of a chat, which is not what we do.
        if value not in (None, dataclasses.MISSING) and name != "assistant_only_loss":
            words += [f"--{name}", value]
    assert plan(*words).stderr.count("not needed") == 1


def test_flags_that_are_not_needed_change_no_bit(overspill, tmp_path):
    pasted = {"logging_steps": 1, "report_to": "none", "per_device_eval_batch_size": 4}
    pasted |= {"dataloader_num_workers": 2, "do_train": True, "evaluation_strategy": "no"}
    for name, flags in {"plain": {}, "pasted": pasted}.items():
        parity.train(overspill, models.folder("llama"), ROWS, tmp_path / name, max_steps=2, **flags)
    plain, other = (tmp_path / name / "model.safetensors" for name in ("plain", "pasted"))
    assert plain.read_bytes() == other.read_bytes()


def test_values_take_trainers_forms(overspill, plan):
    line = "--do_train --tf32 yes --disable_tqdm 1 --bf16 t --no_remove_unused_columns --run_name="
    line += " --include_for_metrics inputs loss --include_num_input_tokens_seen --fsdp False"
    line += " --hub_token secret --label_smoothing_factor 0.0 --seed 3 --data_seed 3"
    line += " --eval_strategy no --eval_steps 5 --local_rank=-1 --report_to none tensorboard"
    line += " --metric_for_best_model loss --save_total_limit 0"
    said = plan(*line.split(), "--gradient_checkpointing_kwargs", '{"use_reentrant": false}').stderr
    (notice,) = [line for line in said.splitlines() if "not needed" in line]
    assert all(flag in notice for flag in ("--do-train", "--tf32", "--include-for-metrics"))
    assert "secret" not in said
    for before in (["--report_to", "none"], ["--do_train"], ["--include_num_input_tokens_seen"]):
        overspill("train", *before, models.folder("llama"), dry_run=True)
    overspill("eval", models.folder("llama"), dry_run=True, report_to="none", logging_steps=5)
    assert "dataloader" not in overspill("train", "--help").stdout


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max_seq_length 6", "--max-length 6"),
        ("--per_gpu_train_batch_size 3", "--per-device-train-batch-size 3"),
        ("--train_sampling_strategy sequential", "--no-shuffle"),
    ],
)
def test_another_name_for_an_option_is_obeyed(overspill, tmp_path, theirs, ours):
    data = models.write_rows(tmp_path / "rows.jsonl", models.rows([5, 9, 7, 12] * 3))

    def losses(name, line):
        flags = {"data": data, "output_dir": tmp_path / name, "max_steps": 1}
        overspill("train", models.folder("llama"), *line.split(), **flags)
        return [step["loss"] for step in parity.read_log(tmp_path / name)]

    assert losses("theirs", theirs) == losses("ours", ours) != losses("neither", "")


@pytest.mark.parametrize(
    "line",
    [
        "--report_to wandb",
        "--report_to tensorboard wandb",
        "--push_to_hub",
        "--label_smoothing_factor 0.1",
        "--neftune_noise_alpha 5",
        "--dataloader_drop_last True",
        "--group_by_length",
        "--train_sampling_strategy group_by_length",
        "--load_best_model_at_end",
        "--eval_strategy epoch",
        "--eval_strategy steps",
        "--eval_on_start",
        "--metric_for_best_model f1",
        "--data_seed 1",
        "--fsdp full_shard",
        "--fsdp",
        "--no_average_tokens_across_devices",
        "--resume_from_checkpoint out/checkpoint-5",
        '--lr_scheduler_kwargs {"num_cycles":2}',
        "--assistant_only_loss False",
        "--dataset_text_field body",
        "--dataloader_num_workers many",
    ],
)
def test_what_we_do_not_do_is_refused_by_name(plan, line):
    complaint = plan(*line.split(), status=2).stderr
    assert line.split()[0].replace("_", "-") in complaint
    assert "unknown" not in complaint


def test_python_takes_the_values_of_training_arguments(open_engine, tmp_path, caplog):
    import overspill

    arguments = transformers.TrainingArguments(
        tmp_path, dataloader_num_workers=2, use_cpu=True, max_steps=2
    )
    options = {name: value for name, value in arguments.to_dict().items() if name != "output_dir"}
    with caplog.at_level(logging.INFO, "overspill"):
        assert open_engine(models.folder("llama"), **options).train_batch(ROWS) > 0
    assert caplog.text.count("--dataloader-num-workers") == 1
    with pytest.raises(overspill.UsageError, match="--report-to wandb is not supported"):
        open_engine(models.folder("llama"), report_to=["wandb"])


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("train --loging_steps", "--logging-steps"),
        ("train --wieght_decay", "--weight-decay"),
        ("generate --temp", "--temperature"),
        ("gen", "'generate'"),
        ("train --device_map", None),
        ("train --data_path", None),
        ("train --steps", None),
        ("generate --num_beams", None),
        ("generate --guidance_scale", None),
        ("deploy", None),
        ("retrained", None),
    ],
)
def test_a_suggestion_is_near(overspill, line, meant):
    complaint = overspill(*line.split(), status=2).stderr.splitlines()[0]
    assert "unknown" in complaint
    assert complaint.partition("; did you mean ")[2] == (f"{meant}?" if meant else "")


def test_a_suggestion_for_an_option_or_a_deepspeed_key_is_near(open_engine, plan):
    import overspill

    with pytest.raises(overspill.UsageError, match=r"unknown option --num_steps$"):
        open_engine(models.folder("llama"), num_steps=1)
    said = plan("--deepspeed", json.dumps({"fp8": {}, "optimzier": {}})).stderr
    assert "fp8, optimzier (did you mean optimizer?)" in said
