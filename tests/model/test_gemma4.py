"""What Gemma 4's blocks pass to each other: per-layer inputs, and shared keys and values."""

import models
import parity
import pytest
from placement import Job

ROWS = parity.mask_prompts(models.rows([70, 5, 33]))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma4_text", {"attention_k_eq_v": True, "attention_bias": True}),
        ("gemma4_text", {"num_kv_shared_layers": 1, "hidden_size_per_layer_input": 0}),
        ("gemma4-mixed", {"hidden_size_per_layer_input": 14, "vocab_size_per_layer_input": 300}),
    ],
)
def test_gradients_when_blocks_are_computed_again(overspill, tmp_path, name, changes):
    """By then the stream holds gradients, and no longer what was passed."""
    folder = models.folder(name, **changes)
    model = models.load(folder)
    parity.assert_greedy(model, parity.generate(overspill, folder, ROWS, tmp_path, 3), 3)
    loss, gradients = parity.torch_gradients(model, ROWS)
    our_loss, ours = parity.our_gradients(
        overspill, folder, ROWS, tmp_path / "out", gradient_checkpointing=True
    )
    assert our_loss == pytest.approx(loss, rel=1e-5)
    parity.assert_tensors_agree(ours, gradients)


def test_a_layer_that_borrows_has_no_kv_cache(overspill, tmp_path):
    def kv_bytes(**changes):
        job = Job(overspill, tmp_path, "generate", models.folder("gemma4_text", **changes))
        job.run()
        return job.report["state"]["KV cache"]["bytes"]

    lenders = {"num_hidden_layers": 2, "layer_types": [models.SLIDING, models.FULL]}
    assert kv_bytes() == kv_bytes(num_kv_shared_layers=0, **lenders)
    assert kv_bytes() < kv_bytes(num_kv_shared_layers=0) / 2


def wide():
    """Its per-layer embeddings are most of it."""
    rows = {"vocab_size": 9001, "vocab_size_per_layer_input": 9001}
    return models.folder("gemma4_text", "bf16", hidden_size_per_layer_input=130, **rows)


def test_per_layer_embeddings_are_read_by_rows(overspill, tmp_path):
    job = Job(overspill, tmp_path, "generate", wide(), rows=models.rows([3]), max_new_tokens=1)
    job.run(memory=job.minimum(1), threads=1)
    table = parity.read_weights(wide())["model.embed_tokens_per_layer.weight"]
    assert job.report["disk_read_bytes"] < table.nbytes / 3


def test_the_budget_changes_no_bit_of_them(overspill, tmp_path):
    Job(overspill, tmp_path, "train", wide(), max_steps=2).assert_same_bits([(1, 0)])


def test_guessing_changes_no_bit(paced, tmp_path):
    folder, prompts = models.folder("gemma4_text"), models.rows([60, 3])
    plain, guessed = (
        parity.generate(paced, folder, prompts, tmp_path, 12, draft=draft)
        for draft in ("none", folder)
    )
    assert plain == guessed
