"""Runs that are stopped, killed or damaged, and then resumed."""

import json
import random
import shutil
import signal
import struct
import time

import models
import parity
import pytest
import torch
import transformers
import xxhash
from command import read_until
from runs import ROWS, Run
from safetensors.torch import load_file, save_file

FILES = ["master.safetensors", "optimizer.safetensors", "state.json", "checksums.xxh128"]


def write_config(path, device, precision):
    place = {"device": device}
    zero = {"stage": 3, "offload_param": place, "offload_optimizer": place}
    path.write_text(json.dumps({"zero_optimization": zero} | precision))
    return path


BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 20, "loss_scale_window": 2}}
RECIPES = {
    "plain": (BF16, {"weight_decay": 0.1, "warmup_steps": 3}),
    "packed-8bit": (BF16, {"packing": True, "max_length": 32, "optim": "adamw_8bit"}),
    "fp16": (FP16, {}),
    "lora": (BF16, {"lora_rank": 3, "lora_dropout": 0.2}),
    "quantized-lora": (BF16, {"lora_rank": 3, "quantize": "int8"}),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_killed_again_and_again_ends_with_the_same_bits(overspill, tmp_path, name):
    precision, flags = RECIPES[name]
    flags, spills = flags | {"num_train_epochs": 6}, overspill.cache / name
    placements = [
        {
            "deepspeed": write_config(tmp_path / "ram.json", "none", precision),
            "offload_dir": spills / "one",
            "threads": 2,
        },
        {
            "deepspeed": write_config(tmp_path / "disk.json", "nvme", precision),
            "offload_dir": spills / "other",
            "memory": "40MiB",
            "threads": 1,
        },
    ]
    unbroken = Run(overspill, tmp_path, "unbroken", **flags)
    unbroken(**placements[0])
    if name == "fp16":
        assert {row.get("skipped", False) for row in unbroken.log()[8:]} == {False, True}

    broken = Run(overspill, tmp_path, save_steps=1, resume=True, **flags)
    delays = random.Random(name)
    # A paced run gets at most two steps further each time, so it never ends by itself.
    for kill in range(min(12, (len(unbroken.log()) - 1) // 2)):
        with broken.start(**placements[kill % 2]) as process:
            read_until(process.stderr, "Saved")
            time.sleep(delays.uniform(0, 0.01))  # varies the place; any must do
            process.kill()
        assert process.returncode == -signal.SIGKILL
        assert "quantize" in flags or not list(spills.glob("*/*"))
    assert "Going on from" in broken(**placements[1]).stderr
    assert broken.bits() == unbroken.bits()
    assert not list(broken.output.glob("**/*.partial"))


@pytest.mark.quick
def test_a_signal_loses_no_step(overspill, tmp_path):
    stopped = Run(overspill, tmp_path, max_steps=10**6, lr_scheduler_type="constant", resume=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        with stopped.start() as process:
            read_until(process.stderr, "gradient norm")
            process.send_signal(number)
            assert "go on with --resume" in process.stderr.read()
        assert f"checkpoint-{len(stopped.log())}" in stopped.checkpoints()
    unbroken = Run(overspill, tmp_path, "unbroken", lr_scheduler_type="constant", save_dtype="f32")
    unbroken(max_steps=len(stopped.log()))
    assert stopped.log() == unbroken.log()
    saved = load_file(stopped.output / f"checkpoint-{len(stopped.log())}" / FILES[0])
    torch.testing.assert_close(saved, parity.read_weights(unbroken.output), rtol=0, atol=0)


@pytest.mark.memory
def test_saving_and_resuming_hold_the_smallest_budget(overspill, tmp_path):
    run = Run(overspill, tmp_path, folder=models.folder("large"), max_steps=2, save_steps=1)
    run(memory="1GiB")
    expected = run.bits()
    run(dry_run=True, threads=1, report=tmp_path / "plan.json")
    budget = json.loads((tmp_path / "plan.json").read_text())["minimum_memory_bytes"]
    result = run.again(memory=budget, threads=1)
    assert "checkpoint-1" in result.stderr
    assert result.peak_bytes <= budget < (run.output / "checkpoint-2" / FILES[1]).stat().st_size
    assert run.bits() == expected


@pytest.fixture
def cut_short(overspill, tmp_path):
    """A run of six steps with checkpoints 2 and 4 and no export, and the bits that it ends with."""
    run = Run(overspill, tmp_path, max_steps=6, save_steps=2, save_total_limit=3)
    run()
    expected = run.bits()
    parity.drop_export(run.output)
    return run, expected


def flip(path, share):
    data = bytearray(path.read_bytes())
    data[int(share * (len(data) - 1))] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_named_and_the_checkpoint_before_is_used(cut_short, name):
    run, expected = cut_short
    path = run.output / "checkpoint-4" / name
    harms = [lambda share=share: flip(path, share) for share in (0, 0.5, 1)]
    for harm in [*harms, lambda: path.write_bytes(path.read_bytes()[:-9]), path.unlink]:
        harm()
        said = run.again().stderr
        (notice,) = (line for line in said.splitlines() if "Passing over" in line)
        assert "checkpoint-4" in notice
        assert name in notice
        assert f"Going on from {run.output}/checkpoint-2" in said
        assert run.bits() == expected
        assert run.checkpoints() == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]


@pytest.mark.parametrize(
    ("first", "damaged", "second", "steps"),
    [
        ({"save_steps": 3}, 6, {"save_steps": 8}, [3, 6, 8]),
        ({"save_steps": 2}, 4, {"save_steps": 8, "save_total_limit": 3}, [2, 4, 6, 8]),
        ({"save_steps": 3}, 6, {"save_steps": 6}, [6, 8]),  # saved again, it counts
    ],
)
def test_a_damaged_checkpoint_displaces_no_whole_one(
    overspill, tmp_path, first, damaged, second, steps
):
    run = Run(overspill, tmp_path, max_steps=8)
    run(save_total_limit=0, **first)
    flip(run.output / f"checkpoint-{damaged}" / FILES[0], 0.5)
    run.again(**second)
    assert run.checkpoints() == [f"checkpoint-{step}" for step in steps]


def test_what_a_crash_leaves_is_put_back_or_removed(cut_short):
    run, expected = cut_short
    shutil.copytree(run.output / "checkpoint-2", run.output / "checkpoint-2.replaced")
    shutil.copytree(run.output / "checkpoint-2", run.output / "checkpoint-5.partial")
    (run.output / "checkpoint-4").rename(run.output / "checkpoint-4.replaced")
    assert f"Going on from {run.output}/checkpoint-4" in run(resume=True).stderr
    assert run.bits() == expected
    assert run.checkpoints() == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]


def test_a_change_is_refused_by_name(cut_short, tmp_path):
    run, expected = cut_short
    assert "--resume" in run(status=1).stderr
    changes = {
        "learning_rate was 0.001 and is now 0.002": {"learning_rate": 2e-3},
        "seed was 42 and is now 1": {"seed": 1},
        "cannot be shortened to 3": {"max_steps": 3},
        "train_batch_size was 2 and is now 4": {"gradient_accumulation_steps": 2},
        "optim was": {"optim": "adamw_8bit"},
        "dtype was": {"dtype": "f32"},
        "lora_rank was 0 and is now 2": {"lora_rank": 2},
        "data has changed": {"data": models.write_rows(tmp_path / "other.jsonl", ROWS[::-1])},
    }
    for message, flags in changes.items():
        assert message in run(resume=True, status=1, **flags).stderr
    assert run.log() == expected[0]
    moved = tmp_path / "moved.json"
    moved.write_text(json.dumps([row | {"unused": 1} for row in ROWS]))
    run(resume=True, data=moved, per_device_train_batch_size=1, gradient_accumulation_steps=2)
    assert run.bits() == expected


def test_lora_refuses_other_frozen_weights(overspill, tmp_path):
    flags = {"max_steps": 2, "save_steps": 1, "lora_rank": 2, "resume": True}
    Run(overspill, tmp_path, folder=models.folder("llama"), **flags)()
    other = Run(overspill, tmp_path, folder=models.folder("llama", "bf16"), **flags)
    assert "another model's weights" in other(status=1).stderr


def test_trainers_checkpoints_are_left_alone(overspill, tmp_path):
    run = Run(overspill, tmp_path, max_steps=6, save_steps=2, resume=True)
    theirs = run.output / "checkpoint-1" / "trainer_state.json"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("{}")
    assert "trainer_state.json" in run(status=1).stderr
    assert theirs.exists()


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ({"save_steps": 1}, [6, 7]),
        ({"save_steps": 1, "save_total_limit": 1}, [7]),
        ({"save_steps": 2, "save_total_limit": 0}, [2, 4, 6, 7]),
        ({"save_steps": 0.3, "save_total_limit": 3}, [3, 6, 7]),
        ({"save_minutes": 1e-9, "save_total_limit": 3}, [5, 6, 7]),
        ({"save_strategy": "epoch"}, [5, 7]),
        ({"save_strategy": "no", "save_minutes": 1e-9}, []),
        ({}, [7]),
    ],
)
def test_which_checkpoints_are_kept(overspill, tmp_path, flags, steps):
    run = Run(overspill, tmp_path, max_steps=7, **flags)
    run()
    assert run.checkpoints() == [f"checkpoint-{step}" for step in steps]


def test_a_large_state_is_kept_at_the_end_only_on_request(overspill, tmp_path):
    run = Run(overspill, tmp_path, folder=models.folder("large", vocab_size=48000), max_steps=1)
    run()
    assert (run.output / "model.safetensors").stat().st_size * 3 > 256 << 20
    assert not run.checkpoints()
    assert "there is no whole checkpoint" in run(resume=True, max_steps=2, status=1).stderr


def test_disk_space_is_checked_before_the_first_step(overspill, tmp_path):
    run = Run(overspill, tmp_path, max_steps=10**9, save_steps=1, save_total_limit=0)
    said = run(status=1).stderr
    assert f"not enough disk space at {run.output}" in said
    assert "--save-total-limit" in said
    assert not run.output.exists()


def test_a_failed_save_spares_the_last_checkpoint(cut_short):
    run, expected = cut_short
    shutil.rmtree(run.output / "checkpoint-4")
    limit = (run.output / "checkpoint-2" / FILES[1]).stat().st_size // 4 * 3
    said = run(resume=True, status=1, wrapper=["prlimit", f"--fsize={limit}"]).stderr
    assert FILES[1] in said
    assert run.checkpoints() == ["checkpoint-2"]
    run(resume=True)
    assert run.bits() == expected


@pytest.mark.quick
def test_a_checkpoint_written_from_the_manual_opens(overspill, tmp_path):
    """PyTorch takes the first step, and we the second."""
    folder = models.folder("llama")
    model, rows = models.load(folder), models.rows([11, 20, 7, 16])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    parity.torch_gradients(model, rows[:2])
    optimizer.step()

    saved = tmp_path / "out" / "checkpoint-1"
    saved.mkdir(parents=True)
    save_file({name: p.data for name, p in model.named_parameters()}, saved / FILES[0])
    moments = {
        f"{name}.{key}": optimizer.state[p][key]
        for name, p in model.named_parameters()
        for key in ("exp_avg", "exp_avg_sq")
    }
    save_file(moments, saved / FILES[1])
    ids = [row["input_ids"] for row in rows]
    data = b"".join(struct.pack(f"<q{2 * len(each)}i", len(each), *each, *each) for each in ids)
    state = {"format": 1, "steps": 1, "updates": 1, "skipped_in_a_row": 0, "loss_scale": 1}
    state |= {"hysteresis_left": 2, "clean_steps": 1, "data": xxhash.xxh3_64_hexdigest(data)}
    state["recipe"] = {"dtype": "f32", "train_batch_size": 2, "learning_rate": 1e-3, "seed": 42}

    def finish(**changes):
        (saved / FILES[2]).write_text(json.dumps(state | changes))
        sums = {name: xxhash.xxh3_128_hexdigest((saved / name).read_bytes()) for name in FILES[:3]}
        (saved / FILES[3]).write_text("".join(f"{sums[name]}  {name}\n" for name in sums))

    flags = {"dtype": "f32", "no_shuffle": True, "max_grad_norm": 0, "resume": True}
    run = Run(overspill, tmp_path, "out", folder, rows, lr_scheduler_type="constant", **flags)
    finish(format=2)
    assert "its format is 2" in run(max_steps=2, status=1).stderr
    finish()
    run(max_steps=2)
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    loss, _ = parity.torch_gradients(model, rows[2:])
    optimizer.step()
    assert [(row["step"], row["loss"]) for row in run.log()] == [(2, pytest.approx(loss, rel=1e-5))]
    theirs = dict(model.named_parameters())
    ours = parity.read_weights(run.output)
    assert parity.distance(ours, theirs) < 1e-3 * parity.distance(before, theirs)


def test_a_template_that_tells_the_time_does_not_change_the_data(overspill, paced, tmp_path):
    folder = models.copy(models.folder("llama", vocab_size=50257), tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.chat_template = (
        "{{ strftime_now('%Y %H:%M:%S') }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    turns = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "Now."}]
    run = Run(paced, tmp_path, folder=folder, rows=[{"messages": turns}], save_steps=1)
    run()
    unbroken = run.bits()
    run.overspill = overspill  # years later
    assert "Going on from" in run.again().stderr
    assert run.bits() == unbroken
