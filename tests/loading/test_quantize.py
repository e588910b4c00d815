"""--quantize: its results against transformers', and the life of its cache."""

import fcntl
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import models
import numpy as np
import parity
import peft
import pytest
import torch
from command import read_until
from placement import Job

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

ROWS = parity.mask_prompts(models.rows([70, 5, 33]))
# A value rounded to 8 bits is off by about 0.6% of its block's usual size. A gradient has been
# through some sixteen such roundings, of weights and of activations.
EIGHT_BITS = 0.05


def entries(offload):
    return sorted(path for path in offload.glob("quantized-*/*") if path.name != "lock")


def decode(data, outputs, inputs, bits):
    """A weight as src/base/quantized.h lays it out, and the bytes that follow it."""
    panels, blocks, block_bytes = -(-outputs // 16), -(-inputs // 32), 32 + 64 * bits
    size = panels * blocks * block_bytes
    raw = np.frombuffer(data, np.uint8, size).reshape(panels, blocks, block_bytes)
    header = raw[..., :32].copy().view("<u2").astype(int)[..., None]
    scale = (1 + (header >> 6 & 31) / 32) * 2.0 ** ((header >> 11) - 22)
    zero = (header & 63) * 2**bits / 64
    codes = raw[..., 32:].reshape(panels, blocks, bits, 16, 4)
    codes = np.concatenate([codes & 15, codes >> 4], -1) if bits == 4 else codes[..., [0, 2, 1, 3]]
    values = scale * (codes.swapaxes(2, 3).reshape(panels, blocks, 16, 32) - zero)
    weight = values.swapaxes(1, 2).reshape(panels * 16, -1)[:outputs, :inputs]
    return torch.tensor(weight).float(), data[size + -size % 4096 :]


def load_int4(folder, entry):
    """A Llama or GPT-2 with the entry's weights. Tokens are still looked up in the exact table."""
    model, data = models.load(folder), entry.read_bytes()[4096:]
    layers = [each for each in model.modules() if type(each).__name__ in ("Linear", "Conv1D")]
    if model.config.tie_word_embeddings:
        layers.insert(0, layers.pop())
    for layer in layers:
        turn = torch.t if type(layer).__name__ == "Conv1D" else torch.clone
        exact = turn(layer.weight.data)
        weight, data = decode(data, *exact.shape, 8 if layer is model.lm_head else 4)
        assert (weight - exact).norm() < 0.085 * exact.norm()  # Q4_0 leaves 0.086 of a bell curve
        layer.weight = torch.nn.Parameter(turn(weight))
    assert not data
    return model


def add_adapter(model, path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=5, init_lora_weights=False, target_modules="all-linear")
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(path)
    return model


def gradient_error(ours, model):
    theirs = parity.torch_gradients(model, ROWS)[1]
    theirs = {name.replace(".default", ""): gradient for name, gradient in theirs.items()}
    return parity.distance(ours, theirs) / parity.norm(theirs.values())


def lora_gradients(overspill, folder, scratch, **flags):
    adapter = scratch / "adapter"
    return parity.our_gradients(
        overspill, folder, ROWS, scratch / "out", start=adapter, adapter=adapter, **flags
    )[1]


@pytest.mark.parametrize("name", [*models.FAMILIES, "opt-350m"])
def test_int8_stays_near_the_exact_model(overspill, tmp_path, name):
    folder = models.folder(name)
    model = models.load(folder)
    for row in parity.generate(overspill, folder, ROWS, tmp_path, 6, quantize="int8"):
        new = row["token_ids"]
        logits = model(torch.tensor([row["input_ids"] + new[:-1]])).logits[0, -len(new) :].detach()
        expected = logits.log_softmax(-1)[range(len(new)), new]
        error = (torch.tensor(row["logprobs"]) - expected).abs().max()
        assert 10 * parity.ROUNDING < error < 2 * EIGHT_BITS * logits.std()


@pytest.mark.quick
@pytest.mark.parametrize("name", ["llama", "llama-biased", "gpt2"])
def test_lora_learns_through_the_quantized_weights(overspill, tmp_path, offload, name):
    folder = models.folder(name)
    exact = add_adapter(models.load(folder), tmp_path / "adapter")
    ours = lora_gradients(overspill, folder, tmp_path, quantize="int4", offload_dir=offload)
    (entry,) = entries(offload)
    rounded = add_adapter(load_int4(folder, entry), tmp_path / "same")
    assert gradient_error(ours, rounded) < EIGHT_BITS < gradient_error(ours, exact) / 3


def test_full_training_is_refused(overspill, tmp_path):
    data = models.write_rows(tmp_path / "rows.jsonl", ROWS)
    flags = {"data": data, "output_dir": tmp_path / "out", "quantize": "int8"}
    message = overspill("train", models.folder("llama"), status=2, **flags).stderr
    assert "--quantize" in message
    assert "--lora-rank" in message


def test_a_run_resumes_only_on_the_same_base(overspill, tmp_path):
    flags = {"lora_rank": 2, "max_steps": 2, "save_steps": 1}
    output, folder = tmp_path / "out", models.folder("llama")
    log = parity.train(overspill, folder, ROWS, output, quantize="int4", **flags)
    parity.drop_export(output)
    again = parity.train(overspill, folder, ROWS, output, quantize="int4", resume=True, **flags)
    assert [step["loss"] for step in again] == [step["loss"] for step in log]
    with pytest.raises(AssertionError, match='quantize was "int4" and is now "int8"'):
        parity.train(overspill, folder, ROWS, output, quantize="int8", resume=True, **flags)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("generate", {"quantize": "int4"}),
        ("eval", {"quantize": "int8"}),
        ("train", {"quantize": "int4", "lora_rank": 5}),
    ],
)
def test_budget_and_threads_change_no_bit(overspill, tmp_path, command, flags):
    job = Job(overspill, tmp_path, command, models.folder("large", "bf16"), **flags)
    ample, smallest, _ = job.assert_same_bits([(1, 0), (3, 2 << 20)])
    assert smallest["tile_elements"] < ample["tile_elements"]


def test_batch_changes_no_bit(overspill, tmp_path):
    def generate(prompts):
        folder = models.folder("gpt2")
        return parity.generate(overspill, folder, prompts, tmp_path, 20, quantize="int4")

    assert [generate([row])[0] for row in ROWS] == generate(ROWS)


@pytest.mark.memory
@pytest.mark.parametrize("name", ["large", "gpt2"])
def test_conversion_fits_the_dry_runs_minimum(overspill, tmp_path, offload, name):
    sizes = {"n_embd": 618, "n_layer": 1, "n_inner": 9001} if name == "gpt2" else {}
    job = Job(overspill, tmp_path, "generate", models.folder(name, **sizes), quantize="int4")
    job.flags["offload_dir"] = offload
    minimum = job.minimum(2)
    assert str(minimum) in job.run(memory=minimum - 1, threads=2, status=1).stderr
    assert not entries(offload)
    assert job.run(memory=minimum, threads=2).peak_bytes <= minimum
    (entry,) = entries(offload)
    tight = entry.read_bytes()
    assert len(tight) == 4096 + job.report["quantized_bytes"]
    assert job.run(memory=minimum, threads=2).peak_bytes <= minimum  # which checks the entry
    entry.unlink()
    job.run(threads=1)
    assert entry.read_bytes() == tight


class Scorer:
    """Evaluates in int8, with an offload folder of its own."""

    def __init__(self, overspill, scratch, offload):
        self.overspill = overspill
        data = models.write_rows(scratch / "rows.jsonl", ROWS)
        self.flags = {"data": data, "quantize": "int8", "offload_dir": offload}

    def __call__(self, folder, **flags):
        return self.overspill("eval", folder, **self.flags | flags)

    def loss(self, folder, *, converts, **flags):
        result = self(folder, **flags)
        assert ("Quantizing the weights" in result.stderr) == converts
        return result.rows[0]["loss"]

    def start_waiting(self, folder):
        process = self.overspill.start("eval", folder, **self.flags)
        read_until(process.stderr, "Waiting for another process")
        return process


@pytest.fixture
def score(overspill, tmp_path, offload):
    return Scorer(overspill, tmp_path, offload)


@pytest.mark.quick
def test_each_type_is_converted_once(score, offload):
    folder = models.folder("llama", layout="sharded")
    int8, int4 = (score.loss(folder, converts=True, quantize=kind) for kind in ("int8", "int4"))
    assert score.loss(folder, converts=False) == int8 != int4
    assert score.loss(folder, converts=False, quantize="int4") == int4
    assert score.loss(models.folder("llama", layout="bin"), converts=True) == int8
    assert entries(offload)[0].parent.stat().st_mode & 0o077 == 0


def overwrite_last_weight(folder, value):
    """In place, so that the file keeps its size and its time of modification."""
    path = folder / "model.safetensors"
    before, data = path.stat(), bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    end = start + json.loads(data[8:start])["lm_head.weight"]["data_offsets"][1]
    data[end - 4 : end] = np.float32(value).tobytes()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_changed_source_is_converted_again(score, tmp_path, offload):
    folder = models.copy(models.folder("llama"), tmp_path / "model")
    before = score.loss(folder, converts=True)
    overwrite_last_weight(folder, 9)
    assert score.loss(folder, converts=True) != before
    assert len(entries(offload)) == 1


def test_weight_that_is_not_finite_is_named(score, tmp_path, offload):
    folder = models.copy(models.folder("llama"), tmp_path / "model")
    overwrite_last_weight(folder, np.nan)
    assert "lm_head.weight cannot be quantized" in score(folder, status=1).stderr
    assert not entries(offload)


def test_leftovers_are_dropped(score, tmp_path, offload):
    score.loss(models.folder("llama"), converts=True)
    (kept,) = entries(offload)
    score.loss(models.copy(models.folder("gpt2"), tmp_path / "model"), converts=True)
    shutil.rmtree(tmp_path / "model")
    kept.with_name("killed.weights.partial").write_bytes(b"half")
    assert len(entries(offload)) == 3
    score.loss(models.folder("llama"), converts=False)
    assert entries(offload) == [kept]


def test_damaged_entry_is_replaced(score, offload):
    loss = score.loss(models.folder("llama"), converts=True)
    (entry,) = entries(offload)
    sound = entry.read_bytes()
    # The title, the checksum, the first weight, one in the middle, and the last padding.
    places = [0, 4095, 4096, len(sound) // 2, len(sound) - 1]
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in places]
    for damaged in [*flipped, sound[:-1], sound + b"x", b""]:
        entry.write_bytes(damaged)
        result = score(models.folder("llama"))
        assert f"Replacing {entry}" in result.stderr
        assert result.rows[0]["loss"] == loss
        assert entry.read_bytes() == sound


def test_processes_share_one_conversion(score, offload):
    score.loss(models.folder("gpt2"), converts=True)
    with entries(offload)[0].with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        score.loss(models.folder("gpt2"), converts=False)
        stopped, *both = (score.start_waiting(models.folder("llama")) for _ in range(3))
        stopped.send_signal(signal.SIGINT)
        assert not stopped.communicate()[0]
    (first, first_notes), (second, second_notes) = (process.communicate() for process in both)
    assert json.loads(first) == json.loads(second)
    assert (first_notes + second_notes).count("Quantizing the weights") == 1


def test_failed_conversion_leaves_nothing(score, offload):
    limit = ["env", "--ignore-signal=XFSZ", "prlimit", "--fsize=4000000"]
    result = score(models.folder("large", "bf16"), wrapper=limit, status=1)
    assert "File too large" in result.stderr
    assert not entries(offload)


def test_folder_in_ram_is_refused(score):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert "kept in RAM" in score(models.folder("llama"), offload_dir=folder, status=1).stderr
        assert not entries(Path(folder))
