"""What only Qwen4 has. The tests that take every family cover the rest."""

import models
import parity
import pytest
from placement import Job

LONG_ROWS = parity.mask_prompts(models.rows([290, 2, 15, 16]))


def assert_same_as_transformers(overspill, folder, rows, scratch, **flags):
    model = models.load(folder)
    parity.assert_greedy(model, parity.generate(overspill, folder, rows, scratch, 6), 6)
    loss, gradients = parity.torch_gradients(model, rows)
    our_loss, ours = parity.our_gradients(overspill, folder, rows, scratch / "out", **flags)
    assert our_loss == pytest.approx(loss, rel=1e-5)
    parity.assert_tensors_agree(ours, gradients)


@pytest.mark.parametrize(("budget", "ratio"), [(15, 1), (64, 64), (2048, 4)])
def test_indexers_of_any_size(overspill, tmp_path, budget, ratio):
    """More groups than are scored at once; a group as large as a page; and nothing to choose."""
    folder = models.folder(
        "qwen4_text",
        indexer_budget=budget,
        indexer_compress_ratio=ratio,
        indexer_n_heads=30,
        max_position_embeddings=300,
        layer_types=[models.FULL, models.LINEAR, "indexed_attention"],
        **models.rope("default", partial_rotary_factor=0.5),
    )
    assert_same_as_transformers(overspill, folder, LONG_ROWS, tmp_path, gradient_checkpointing=True)


def test_keys_are_kept_for_a_row_that_outgrows_the_budget(overspill, tmp_path):
    folder = models.folder("qwen4_text")
    outputs = parity.generate(overspill, folder, models.rows([2, 1]), tmp_path, 30)
    parity.assert_greedy(models.load(folder), outputs, 30)


def test_pages_on_disk_and_prompts_in_pieces_change_no_bit(overspill, tmp_path):
    folder = models.folder("qwen4_text", "bf16", indexer_head_dim=256)
    job = Job(overspill, tmp_path, "generate", folder, models.rows([150, 70, 5, 150]))
    pages = job.assert_same_bits([(1, 0)])[-1]["state"]["KV cache"]
    assert pages["resident_bytes"] < pages["bytes"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"indexer_budget": 13}, "multiple of indexer_compress_ratio"),
        ({"indexer_compress_ratio": 3}, "powers of two"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads is 2"),
        ({"indexer_head_dim": 15}, "room for the 16 columns"),
        ({"output_gate_type": "relu"}, "silu or sigmoid"),
        ({"hc_count": 1}, "hc_count is 1"),
    ],
)
def test_refusals_name_their_key(overspill, tmp_path, changes, words):
    folder = models.copy(models.folder("qwen4_text"), tmp_path / "model", **changes)
    assert words in overspill("generate", folder, dry_run=True, status=1).stderr
