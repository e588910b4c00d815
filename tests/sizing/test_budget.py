"""The budget holds as the kernel measures it, and a run leaves nothing behind."""

import filecmp
import hashlib
import json
import os
import subprocess

import models
import pytest
from command import read_until

MIB = 1 << 20
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMANDS = ["generate", "train", "eval"]


@pytest.fixture
def disk(overspill, tmp_path):
    """A folder that, unlike /tmp on some systems, is not itself the page cache."""
    folder = overspill.cache / tmp_path.name
    folder.mkdir()
    return folder


@pytest.fixture
def model(disk):
    """36 MiB of weights: more than the smallest budget can keep."""
    return models.copy(models.folder("large"), disk / "model")


@pytest.fixture
def job(overspill, model, disk):
    """Runs any of the commands on the same few rows."""
    rows = models.write_rows(disk / "rows.jsonl", models.rows([40, 9, 77, 23], vocabulary=9001))
    words = {
        "generate": ["--input", rows, "--max-new-tokens", 4],
        "train": ["--data", rows, "--output-dir", disk / "tuned", "--max-steps", 3],
        "eval": ["--data", rows],
    }

    def run(command, **flags):
        result = overspill(command, model, *words[command], report=disk / "report.json", **flags)
        return result, json.loads((disk / "report.json").read_text())

    return run


def minimum_for(job, command, **flags):
    _, plan = job(command, dry_run=True, **flags)
    return plan["minimum_memory_bytes"]


def cached_bytes(files):
    line = ["fincore", "--bytes", "--noheadings", "--output", "RES", *files]
    return sum(map(int, subprocess.check_output(line).split()))


def fingerprint(folder):
    return {
        path.name: (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).digest())
        for path in folder.iterdir()
    } | {".": folder.stat().st_mtime_ns}


@pytest.mark.quick
@pytest.mark.memory
@pytest.mark.parametrize("spare_bytes", [0, 24 * MIB])
@pytest.mark.parametrize("command", COMMANDS)
def test_the_peak_stays_under_the_budget(job, disk, command, spare_bytes):
    between_steps = {"save_steps": 2, "eval_steps": 2, "eval_data": disk / "rows.jsonl"}
    flags = between_steps if command == "train" else {}
    budget = minimum_for(job, command, **flags) + spare_bytes
    result, report = job(command, memory=budget, **flags)
    assert result.peak_bytes <= budget == report["memory_budget_bytes"]
    assert report["peak_memory_bytes"] == pytest.approx(result.peak_bytes, abs=MIB)


@pytest.mark.memory
def test_a_bin_model_is_tuned_and_merged_in_less_than_its_size(overspill, disk):
    folder, budget = models.folder("large", layout="bin"), 32 * MIB
    assert (folder / "pytorch_model.bin").stat().st_size > budget
    rows = models.write_rows(disk / "rows.jsonl", models.rows([9]))
    for command, flags in [
        ("train", {"data": rows, "lora_rank": 2, "max_steps": 1, "output_dir": disk / "adapter"}),
        ("merge", {"adapter": disk / "adapter", "output_dir": disk / "merged"}),
    ]:
        assert overspill(command, folder, memory=budget, threads=2, **flags).peak_bytes <= budget


@pytest.mark.quick
@pytest.mark.parametrize("command", COMMANDS)
def test_one_byte_less_is_refused_with_the_minimum(job, disk, command):
    minimum = minimum_for(job, command)
    result, _ = job(command, memory=minimum - 1, status=1)
    assert str(minimum) in result.stderr
    assert not result.stdout
    assert not (disk / "tuned").exists()


def test_spare_memory_saves_reading(job, model):
    weight_bytes = (model / "model.safetensors").stat().st_size
    _, tight = job("generate", memory=minimum_for(job, "generate"))
    _, ample = job("generate", memory="1GiB")
    assert ample["disk_read_bytes"] < 1.2 * weight_bytes
    assert tight["disk_read_bytes"] > 3 * weight_bytes


@pytest.mark.memory
def test_a_135m_model_generates_in_64_mib(overspill):
    prompt = "What is the capital of France?"
    result = overspill("generate", REAL_MODEL, prompt=prompt, max_new_tokens=7, memory="64MiB")
    assert "Paris" in result.stdout
    assert result.peak_bytes <= 64 * MIB


def test_streamed_and_saved_files_stay_out_of_the_page_cache(job, model, disk):
    weights = model / "model.safetensors"
    assert cached_bytes([weights]) > 30 * MIB  # just copied, so the measure is seen to work
    with weights.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    job("generate", memory=minimum_for(job, "generate"))
    job("train", memory=minimum_for(job, "train", save_steps=2), save_steps=2)
    saved = list((disk / "tuned").rglob("*.safetensors"))
    assert len(saved) >= 2
    assert cached_bytes([weights, *saved]) < MIB


def test_the_model_folder_is_only_read(job, model):
    before = fingerprint(model)
    for command in COMMANDS:
        job(command, memory=minimum_for(job, command))
    assert fingerprint(model) == before


def test_spill_files_vanish_with_a_killed_process(overspill, job, model, disk):
    spill = disk / "spill"
    spill.mkdir()
    flags = {"data": disk / "rows.jsonl", "output_dir": disk / "tuned", "max_steps": 1000}
    memory = minimum_for(job, "train") + 4 * MIB
    with overspill.start_paced(
        "train", model, memory=memory, offload_dir=spill, **flags
    ) as process:
        read_until(process.stderr, "step 2/")
        spilled = process.files_in(spill)
        process.kill()
    assert sum(file.st_size for file in spilled) > 50 * MIB
    assert all(file.st_mode & 0o077 == 0 for file in spilled)
    assert not list(spill.iterdir())


def test_runs_that_share_an_offload_folder_do_not_meet(overspill, disk):
    nvme, zero = disk / "nvme.json", {"stage": 2, "offload_optimizer": {"device": "nvme"}}
    nvme.write_text(json.dumps({"zero_optimization": zero}))
    model, rows = models.folder("llama"), models.write_rows(disk / "rows.jsonl", models.rows([9]))
    flags = {"data": rows, "max_steps": 3, "deepspeed": nvme, "offload_dir": disk / "spill"}
    alone, beside, other = (disk / name for name in ("alone", "beside", "other"))
    overspill("train", model, output_dir=alone, **flags)
    endless = flags | {"max_steps": 10**6, "learning_rate": 0.1}
    with overspill.start_paced("train", model, output_dir=other, **endless) as process:
        read_until(process.stderr, "step 1/")
        overspill("train", model, output_dir=beside, **flags)
        assert process.poll() is None
        process.kill()
    assert filecmp.cmp(alone / "model.safetensors", beside / "model.safetensors", shallow=False)


@pytest.mark.memory
@pytest.mark.parametrize("command", COMMANDS)
def test_the_logits_of_all_positions_are_not_needed_at_once(overspill, disk, command):
    tokens, vocabulary = 1000, 50_000
    shape = {"hidden_size": 12, "num_hidden_layers": 1, "max_position_embeddings": 1024}
    folder = models.folder("llama", vocab_size=vocabulary, **shape)
    rows = models.write_rows(disk / "rows.jsonl", models.rows([tokens]))
    words = {
        "generate": ["--input", rows, "--max-new-tokens", 2],
        "train": ["--data", rows, "--output-dir", disk / "tuned", "--max-steps", 1],
        "eval": ["--data", rows],
    }[command]
    budget = tokens * vocabulary  # half of those logits, even in 16 bits
    memory = budget if command == "train" else "2GiB"  # only training has a use for them
    assert overspill(command, folder, *words, memory=memory, threads=2).peak_bytes <= budget


@pytest.mark.memory
def test_inference_takes_no_memory_for_an_optimizer(job, model):
    moment_bytes = 2 * (model / "model.safetensors").stat().st_size
    for command in ("generate", "eval"):
        assert job(command, memory="2GiB", threads=2)[0].peak_bytes < moment_bytes


def test_weights_asked_to_stay_on_disk_do_so_in_any_budget(job, model):
    weight_bytes = (model / "model.safetensors").stat().st_size
    config = json.dumps({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}})
    _, report = job("generate", deepspeed=config, memory="2GiB", threads=2, draft="none")
    assert report["state"]["weights"]["resident_bytes"] == 0
    assert report["disk_read_bytes"] > 3 * weight_bytes
