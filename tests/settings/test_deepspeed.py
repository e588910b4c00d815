"""DeepSpeed configurations, against real DeepSpeed on the CPU.

The reference runs torch's Adam inside DeepSpeed's engine. With OVERSPILL_DEEPSPEED_OPS=1 it also
runs DeepSpeed's own Adam, which takes minutes to compile.
"""

import json
import os
import random

import models
import pytest
import recipes
from command import read_until

STEPS = 10
# Rows of one length, since DeepSpeed alone takes a mean of the micro-batches' means.
ROWS = models.rows([12] * 4 * STEPS)
UNEVEN_ROWS = models.rows([3 + 7 * i % 19 for i in range(23)])


def block(kind, **params):
    return {"type": kind, "params": params}


def config(optimizer, scheduler=None, stage=2, **keys):
    batch = {"train_batch_size": 4, "gradient_accumulation_steps": 2}
    blocks = {"optimizer": optimizer, "zero_optimization": {"stage": stage}}
    return batch | blocks | ({"scheduler": scheduler} if scheduler else {}) | keys


OPTIMIZERS = {
    "AdamW": block(
        "AdamW", lr=2e-3, betas=[0.8, 0.95], eps=1e-6, weight_decay=0.3, torch_adam=True
    ),
    "Adam": block("Adam", torch_adam=True),
    "coupled": block("adam", lr=3e-3, weight_decay=0.05, adam_w_mode=False, torch_adam=True),
}
SCHEDULERS = {
    "WarmupLR": block("WarmupLR", warmup_num_steps=4),
    "WarmupDecayLR": block(
        "WarmupDecayLR", warmup_min_lr=1e-4, warmup_num_steps=3, total_num_steps=8
    ),
    "WarmupCosineLR": block(
        "WarmupCosineLR",
        warmup_min_ratio=0.1,
        warmup_num_steps=3,
        total_num_steps=STEPS,
        warmup_type="linear",
    ),
}
CONFIGS = {
    f"{optimizer}-{scheduler}": config(
        OPTIMIZERS[optimizer], SCHEDULERS[scheduler], (i + j) % 3 + 1
    )
    for i, optimizer in enumerate(OPTIMIZERS)
    for j, scheduler in enumerate(SCHEDULERS)
} | {
    "unclipped": config(OPTIMIZERS["coupled"], gradient_clipping=0),
    "stage-0": config(OPTIMIZERS["coupled"], stage=0, gradient_clipping=0.3),
}
COMPILED_CONFIGS = {
    "own-defaults": config(block("Adam"), SCHEDULERS["WarmupLR"]),
    "own-decay": config(block("Adam", weight_decay=0.3), SCHEDULERS["WarmupCosineLR"]),
    "own-coupled": config(block("Adam", weight_decay=0.05, adam_w_mode=False)),
    "own-uncorrected": config(block("AdamW", lr=2e-4, bias_correction=False)),
}
COMPILES = os.environ.get("OVERSPILL_DEEPSPEED_OPS") == "1"
needs_compiled_ops = pytest.mark.skipif(not COMPILES, reason="set OVERSPILL_DEEPSPEED_OPS=1")

AUTO = dict.fromkeys(
    [
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    ],
    "auto",
) | {"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}
AUTO_CONFIGS = {
    "no-blocks": AUTO,
    "auto-blocks": AUTO
    | {
        "optimizer": block(
            "AdamW", lr="auto", betas="auto", eps="auto", weight_decay="auto", torch_adam=True
        ),
        "scheduler": block(
            "WarmupDecayLR",
            warmup_min_lr="auto",
            warmup_max_lr="auto",
            warmup_num_steps="auto",
            total_num_steps="auto",
        ),
    },
}
AUTO_FLAGS = {
    "max_steps": STEPS,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "learning_rate": 2e-3,
    "warmup_steps": 0.25,
    "weight_decay": 0.4,
    "adam_beta2": 0.95,
    "max_grad_norm": 0.5,
}


def random_scheduler(chance):
    kind = chance.choice(list(SCHEDULERS))
    optional = {"warmup_type": chance.choice(["log", "linear", "cosine"])}
    if kind == "WarmupCosineLR":
        optional |= {"warmup_min_ratio": chance.random(), "cos_min_ratio": chance.random()}
    else:
        optional |= {"warmup_min_lr": chance.random() / 1e4, "warmup_max_lr": chance.random()}
    params = {key: value for key, value in optional.items() if chance.random() < 0.6}
    if chance.random() < 0.9:
        params["warmup_num_steps"] = chance.randint(1, 12)
    if kind != "WarmupLR":
        params["total_num_steps"] = chance.randint(1, 25)
    return block(kind, **params)


def random_scaler(chance):
    fp16 = {
        "initial_scale_power": chance.randint(2, 10),
        "loss_scale_window": chance.randint(1, 5),
        "min_loss_scale": chance.randint(1, 3),
        "hysteresis": chance.randint(1, 3),
        "consecutive_hysteresis": chance.random() < 0.5,
    }
    return {"fp16": fp16, "overflows": [int(chance.random() < 0.3) for _ in range(80)]}


RANDOM_SCHEDULERS = [random_scheduler(random.Random(seed)) for seed in range(60)]
RANDOM_SCALERS = [random_scaler(random.Random(seed)) for seed in range(40)]


@pytest.fixture(scope="module")
def model():
    return models.folder("llama")


@pytest.fixture(scope="module")
def reference(model, tmp_path_factory):
    jobs = {}
    for name, keys in (CONFIGS | (COMPILED_CONFIGS if COMPILES else {})).items():
        jobs[name] = "train", {"model": model, "rows": ROWS, "config": keys, "steps": STEPS}
    for i, scheduler in enumerate(RANDOM_SCHEDULERS):
        jobs["rates", i] = "rates", {"scheduler": scheduler, "rate": 0.02, "steps": 30}
    for i, scaler in enumerate(RANDOM_SCALERS):
        jobs["scales", i] = "scales", scaler
    for name, keys in AUTO_CONFIGS.items():
        arguments = {"model": model, "rows": UNEVEN_ROWS, "config": keys, "flags": AUTO_FLAGS}
        jobs[name] = "train_with_trainer", arguments
    return recipes.ask_deepspeed(jobs, tmp_path_factory.mktemp("deepspeed"))


def write_config(folder, keys):
    (folder / "ds_config.json").write_text(json.dumps(keys, indent=2))
    return folder / "ds_config.json"


@pytest.mark.parametrize(
    "name", [*CONFIGS, *(pytest.param(name, marks=needs_compiled_ops) for name in COMPILED_CONFIGS)]
)
def test_ten_steps_match_deepspeed(overspill, model, reference, tmp_path, name):
    keys = (CONFIGS | COMPILED_CONFIGS)[name]
    flags = {"deepspeed": write_config(tmp_path, keys), "max_steps": STEPS}
    if "scheduler" not in keys:
        flags["lr_scheduler_type"] = "constant"  # the default is Trainer's, which decays
    ours = recipes.run_overspill(overspill, model, ROWS, tmp_path, **flags)
    recipes.assert_same_run(ours, reference[name], model)


def test_two_ranks_match_deepspeed_on_two(on, model, tmp_path):
    configs = {
        stage: config(OPTIMIZERS["AdamW"], SCHEDULERS["WarmupCosineLR"], stage)
        for stage in range(4)
    }
    arguments = {"model": model, "rows": ROWS, "steps": STEPS}
    jobs = {stage: ("train", arguments | {"config": keys}) for stage, keys in configs.items()}
    for stage, theirs in recipes.ask_deepspeed(jobs, tmp_path, ranks=2).items():
        folder = tmp_path / str(stage)
        folder.mkdir()
        flags = {"deepspeed": write_config(folder, configs[stage]), "max_steps": STEPS}
        ours = recipes.run_overspill(on(2), model, ROWS, folder, **flags)
        recipes.assert_same_run(ours, theirs, model)


@pytest.mark.parametrize("name", AUTO_CONFIGS)
def test_auto_values_match_trainer_over_deepspeed(overspill, model, reference, tmp_path, name):
    flags = AUTO_FLAGS | {"deepspeed": write_config(tmp_path, AUTO_CONFIGS[name])}
    ours = recipes.run_overspill(overspill, model, UNEVEN_ROWS, tmp_path, **flags)
    recipes.assert_same_run(ours, reference[name], model)


def test_schedulers_match_deepspeed(build, reference):
    for i, scheduler in enumerate(RANDOM_SCHEDULERS):
        keys = json.dumps({"optimizer": block("Adam", lr=0.02), "scheduler": scheduler})
        _, steps = recipes.follow(build, [0] * 30, deepspeed=keys)
        rates = [step["learning_rate"] for step in steps]
        assert rates == pytest.approx(reference["rates", i], rel=1e-12, abs=1e-17), keys


def test_the_loss_scale_matches_deepspeed(build, reference):
    for i, scaler in enumerate(RANDOM_SCALERS):
        keys = {"fp16": scaler["fp16"] | {"enabled": True}, "zero_optimization": {"stage": 2}}
        _, steps = recipes.follow(build, scaler["overflows"], deepspeed=json.dumps(keys))
        assert [step["loss_scale"] for step in steps] == reference["scales", i], scaler
    assert {len(reference["scales", i]) < 80 for i in range(len(RANDOM_SCALERS))} == {False, True}


def test_fp16_skips_steps_until_its_scale_fits(overspill, model, tmp_path_factory):
    def run(steps, **keys):
        folder = tmp_path_factory.mktemp("run")
        keys = config(OPTIMIZERS["AdamW"], SCHEDULERS["WarmupLR"], **keys)
        flags = {"deepspeed": write_config(folder, keys), "max_steps": steps}
        return recipes.run_overspill(overspill, model, ROWS[:4], folder, **flags).log

    # Every step sees the same rows, so without the skipped ones this is the f32 run.
    half = run(26, fp16={"enabled": True, "initial_scale_power": 32})
    applied = [row for row in half if row["grad_norm"] is not None]
    assert [row["step"] for row in half] == list(range(1, 27))
    assert 6 <= len(applied) <= 16
    for ours, exact in zip(applied, run(len(applied)), strict=True):
        assert ours["learning_rate"] == exact["learning_rate"]
        assert ours["loss"] == pytest.approx(exact["loss"], rel=5e-3)
        assert ours["grad_norm"] == pytest.approx(exact["grad_norm"], rel=2e-2)


def test_overflow_at_the_minimum_scale_ends_the_run(overspill, model, tmp_path):
    fp16 = {"enabled": True, "initial_scale_power": 31, "min_loss_scale": 2**30}
    result = overspill(
        "train",
        model,
        data=models.write_rows(tmp_path / "rows.jsonl", ROWS),
        output_dir=tmp_path / "out",
        deepspeed=write_config(tmp_path, config(OPTIMIZERS["Adam"], fp16=fp16)),
        status=1,
    )
    assert "loss scale" in result.stderr
    assert not (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize("stage", [1, 3])
def test_nvme_offload_writes_under_nvme_path(overspill, model, tmp_path, stage):
    nvme = overspill.cache / f"nvme {stage}"
    offload = {"device": "nvme", "nvme_path": str(nvme)}
    data = models.write_rows(tmp_path / "rows.jsonl", ROWS)

    def run(name, **zero):
        keys = config(OPTIMIZERS["AdamW"], zero_optimization={"stage": stage} | zero)
        flags = {"deepspeed": write_config(tmp_path, keys), "max_steps": 60, "memory": "1GiB"}
        flags |= {"data": data, "output_dir": tmp_path / name, "report": tmp_path / "report"}
        with overspill.start_paced("train", model, save_strategy="no", **flags) as process:
            read_until(process.stderr, "step 2/")
            held = sum(file.st_size for file in process.files_in(nvme))
            said = process.stderr.read()
        assert process.returncode == 0, said
        written = json.loads((tmp_path / "report").read_text())["disk_written_bytes"]
        return held, written, (tmp_path / name / "model.safetensors").read_bytes()

    moment_bytes = 8 * models.load(model).num_parameters()
    held, written, resident_weights = run("resident")
    assert held == 0
    assert written < 2 * moment_bytes
    held, written, weights = run("offloaded", offload_optimizer=offload, offload_param=offload)
    assert held >= moment_bytes
    assert written >= 59 * moment_bytes
    assert weights == resident_weights
    assert not list(nvme.iterdir())


def test_inference_takes_a_training_config_as_it_is(overspill, model, tmp_path):
    nvme = {"device": "nvme", "nvme_path": str(overspill.cache / "nvme")}
    zero = {"stage": 2, "offload_optimizer": nvme, "offload_param": nvme, "zenflow": {"a": 1}}
    keys = config(block("Lamb"), block("OneCycle"), zero_optimization=zero, train_batch_size=7)
    data = models.write_rows(tmp_path / "rows.jsonl", ROWS[:3])
    for command in [("eval", "--data"), ("generate", "--max-new-tokens", 5, "--input")]:
        line = [command[0], model, *command[1:], data]
        result = overspill(
            *line, deepspeed=write_config(tmp_path, keys), report=tmp_path / "report"
        )
        assert result.rows == overspill(*line).rows
        assert result.stderr.count("not needed: train_batch_size") == 1
        assert json.loads((tmp_path / "report").read_text())["disk_written_bytes"] == 0


def test_a_bad_config_stops_the_run_before_it_starts(overspill, model, tmp_path):
    data = models.write_rows(tmp_path / "rows.jsonl", ROWS)
    path = write_config(tmp_path, config(block("AdamW", eps=-1)))
    result = overspill(
        "train", model, data=data, output_dir=tmp_path / "o", deepspeed=path, status=1
    )
    assert (
        f"{path}: optimizer.params.eps is -1, but must be a finite number above 0" in result.stderr
    )
    assert not (tmp_path / "o").exists()
