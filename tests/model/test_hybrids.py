"""Recurrent layers: a state cannot be cut back, and yet nothing about a job changes a bit."""

import models
import parity
import pytest
from placement import Job

NAMES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen4_moe_text"]
ROWS = parity.mask_prompts(models.rows([150, 2, 33]))


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True, "linear_conv_kernel_dim": 2, "hidden_act": "gelu"},
        {"layer_types": [models.FULL, models.LINEAR, models.LINEAR], "linear_num_key_heads": 6},
    ],
)
def test_long_rows_when_blocks_are_computed_again(overspill, tmp_path, changes):
    folder = models.folder("qwen3_5_text", **changes)
    model = models.load(folder)
    parity.assert_greedy(model, parity.generate(overspill, folder, ROWS, tmp_path, 3), 3)
    loss, gradients = parity.torch_gradients(model, ROWS)
    our_loss, ours = parity.our_gradients(
        overspill, folder, ROWS, tmp_path / "out", gradient_checkpointing=True
    )
    assert our_loss == pytest.approx(loss, rel=1e-5)
    parity.assert_tensors_agree(ours, gradients)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("draft", ["self", "llama"])
def test_drafts_change_no_bit(paced, tmp_path, name, draft):
    """The model's quantized copy is mostly right, and another model mostly wrong."""
    job = Job(paced, tmp_path, "generate", models.folder(name), models.rows([60, 3]))
    job.flags["max_new_tokens"] = 24
    plain = job.bits(draft="none")
    assert job.bits(draft=draft if draft == "self" else models.folder(draft)) == plain
    assert job.report["right_guesses"] < job.report["guesses"]
    assert job.report["right_guesses"] or draft != "self"


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen4_moe_text"])
@pytest.mark.parametrize("batch", [1, 6])
def test_a_shared_start_is_computed_twice_at_most(overspill, tmp_path, name, batch):
    """The second row finds where the rows part, and leaves a snapshot there."""
    start = models.rows([130])[0]["input_ids"]
    rows = [{"input_ids": start + row["input_ids"]} for row in models.rows([9] * 6, seed=1)]
    folder = models.folder(name)
    job = Job(overspill, tmp_path, "generate", folder, rows, max_new_tokens=1)
    job.run(batch_size=batch)
    assert job.report["run_tokens"] == 6 * 139 - 4 * 128
    together = parity.generate(overspill, folder, rows, tmp_path, 3, batch_size=batch)
    assert together[5:] == parity.generate(overspill, folder, rows[5:], tmp_path, 3)


def test_states_on_disk_and_prompts_in_pieces_change_no_bit(overspill, tmp_path):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    folder = models.folder("qwen3_5_text", "bf16", **sizes)
    job = Job(overspill, tmp_path, "generate", folder, models.rows([150, 70, 5, 150]))
    states = job.assert_same_bits([(1, 0)])[-1]["state"]["recurrent states"]
    assert states["resident_bytes"] < states["bytes"]
