"""--optim adamw_8bit: close to AdamW, with fewer bytes, wherever the state lives."""

import json

import models
import parity
import pytest
import torch
from placement import Job
from safetensors.torch import load_file


@pytest.mark.parametrize(("tied", "dtype"), [(True, "bf16"), (False, "f32")])
def test_placement_changes_no_bit(overspill, tmp_path, tied, dtype):
    folder = models.folder("large", "bf16", num_hidden_layers=1, tie_word_embeddings=tied)
    job = Job(overspill, tmp_path, "train", folder, optim="adamw_8bit", dtype=dtype)
    job.assert_same_bits([(1, 0)])


def test_training_follows_adamw(overspill, tmp_path):
    folder, rows = models.folder("gpt2"), models.rows([24] * 32)
    flags = {"learning_rate": 1e-3, "max_steps": 60, "weight_decay": 0.1}
    exact = parity.train(overspill, folder, rows, tmp_path / "exact", **flags)
    ours = parity.train(overspill, folder, rows, tmp_path / "ours", optim="adamw_8bit", **flags)
    assert exact[-1]["loss"] < 0.9 * exact[0]["loss"]
    assert ours[1]["loss"] == exact[1]["loss"]  # nothing is rounded before the first update
    assert ours[-1]["loss"] == pytest.approx(exact[-1]["loss"], rel=0.01)
    start, exact, ours = map(parity.read_weights, (folder, tmp_path / "exact", tmp_path / "ours"))
    assert 0 < parity.distance(ours, exact) < 0.1 * parity.distance(start, exact)


def test_a_step_on_disk_moves_18_bytes_a_parameter(overspill, tmp_path):
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "vocab_size": 2048}
    folder = models.folder("llama", "bf16", tie_word_embeddings=True, **sizes)
    nvme = {"device": "nvme", "nvme_path": str(overspill.cache)}
    config = tmp_path / "config.json"
    zero = {"stage": 3, "offload_param": nvme, "offload_optimizer": nvme}
    config.write_text(json.dumps({"zero_optimization": zero, "bf16": {"enabled": True}}))
    data = models.write_rows(tmp_path / "rows.jsonl", models.rows([2]))

    def moved(steps):
        flags = {"deepspeed": config, "optim": "adamw_8bit", "report": tmp_path / "report.json"}
        output = tmp_path / f"out{steps}"
        overspill("train", folder, data=data, output_dir=output, max_steps=steps, **flags)
        report = json.loads(flags["report"].read_text())
        return (report["disk_read_bytes"] + report["disk_written_bytes"]) / report["parameters"]

    assert 8 < moved(4) - moved(3) <= 18


def unpack(words, columns):
    """As docs/checkpoints.md describes it."""
    blocks = words.to(torch.int32).unflatten(1, (-1, 16))
    scales = ((blocks >> 15) << torch.arange(16)).sum(-1, keepdim=True).int()
    square = (((scales & 255) << 23) + ((blocks & 255) << 20)).view(torch.float32)
    unit = (scales >> 8 << 23).view(torch.float32)
    mean = (blocks << 17 >> 25) * unit * square.sqrt()
    return mean.flatten(1)[:, :columns], square.flatten(1)[:, :columns]


def test_checkpoints_hold_the_documented_code(overspill, tmp_path):
    saved = {}
    for optim in ("adamw_torch", "adamw_8bit"):
        flags = {"optim": optim, "max_steps": 2, "save_steps": 1}
        parity.train(
            overspill, models.folder("llama"), models.rows([30] * 8), tmp_path / optim, **flags
        )
        saved[optim] = load_file(tmp_path / optim / "checkpoint-1" / "optimizer.safetensors")
    exact, ours = saved.values()
    assert torch.equal(ours["model.norm.weight.exp_avg"], exact["model.norm.weight.exp_avg"])
    name = "model.layers.0.mlp.down_proj.weight"
    mean, square = unpack(ours[f"{name}.moments_8bit"], 77)
    expected = exact[f"{name}.exp_avg_sq"]
    torch.testing.assert_close(square, expected, rtol=1 / 8, atol=float(expected.max()) * 2**-31)
    assert ((mean - exact[f"{name}.exp_avg"]).abs() <= square.sqrt() / 8).all()
