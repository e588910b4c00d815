"""What only Qwen4 has. The tests that take every family cover the rest."""

import models
import parity
import pytest
import torch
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


# ---- N-grams

TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding.weight"


def with_ends(rows):
    """Puts the end token at a start, twice in a row, and alone."""
    for row in rows:
        for position in (0, 5, 6, 11):
            if position < len(row["input_ids"]):
                row["input_ids"][position] = 2
    return rows


ROWS = with_ends(models.rows([70, 2, 19])) + models.rows([9], seed=1)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        (
            "qwen4_moe_text",
            {"ple_layer_ids": [3, 1], "eos_token_id": [2, 9], "norm_topk_prob": False},
        ),
        ("qwen4_exp_text", {"ngram_size": 4, "ple_conv_kernel_size": 2, "ple_layer_ids": [3]}),
    ],
)
def test_n_grams_stop_at_end_tokens(overspill, tmp_path, model_type, changes):
    folder = models.copy(
        models.folder("qwen4_moe_text", **changes), tmp_path / "model", model_type=model_type
    )
    assert_same_as_transformers(overspill, folder, ROWS, tmp_path, gradient_checkpointing=True)


def edited(scratch, name, change):
    """A folder in which one of the hash's buffers is another."""
    folder = models.copy(models.folder("qwen4_moe_text"), scratch / "model")
    name = TABLE.replace("ngram_embedding.weight", name)
    models.edit_tensors(folder / "model.safetensors", lambda old: old | {name: change(old[name])})
    return folder, name


def test_the_stored_hash_counts_and_is_exported(overspill, tmp_path):
    """These multipliers overflow, as they can once a vocabulary has grown."""
    folder, name = edited(tmp_path, "layer_multipliers", lambda old: old * 97)
    assert_same_as_transformers(overspill, folder, ROWS, tmp_path)
    before, after = parity.read_weights(folder), parity.read_weights(tmp_path / "out")
    assert after[name].dtype == torch.int64
    assert torch.equal(after[name], before[name])


def test_a_head_outside_the_table_is_refused(overspill, tmp_path):
    folder, _ = edited(tmp_path, "ngram_heads_offsets", lambda old: old + 128)
    assert (
        "ngram_heads_offsets give" in overspill("generate", folder, dry_run=True, status=1).stderr
    )


def test_a_table_in_one_tensor_is_the_same(overspill, tmp_path):
    parts, whole = (models.folder("qwen4_moe_text", layout=each) for each in ("single", "bin"))
    assert TABLE not in parity.read_weights(parts)
    assert parity.generate(overspill, whole, ROWS, tmp_path, 3) == parity.generate(
        overspill, parts, ROWS, tmp_path, 3
    )


@pytest.mark.parametrize(("command", "flags"), [("generate", {}), ("train", {"lora_rank": 2})])
def test_the_least_budget_does_not_grow_with_the_table(overspill, tmp_path, command, flags):
    def least(base):
        folder = tmp_path / str(base)
        models.copy(models.folder("qwen4_moe_text"), folder, ngram_vocab_size_base=base)
        (folder / "model.safetensors").unlink()
        return Job(overspill, tmp_path, command, folder, **flags).minimum(1)

    assert least(100_000_000) == least(100_000)


def test_the_plan_tells_of_the_table(overspill):
    plan = overspill("generate", models.folder("qwen4_moe_text"), dry_run=True).stdout
    assert "n-grams:  13.5 KiB stay on disk" in plan  # 384 rows of 9 floats


def test_a_table_on_disk_trains_to_the_same_bits(overspill, tmp_path):
    """Its parts have several tiles each in training, and the last has fewer."""
    folder = models.folder("qwen4_moe_text", "bf16", ngram_vocab_size_base=9000, ple_embed_dim=96)
    job = Job(overspill, tmp_path, "train", folder, ROWS, max_steps=2)
    job.assert_same_bits([(1, 0)])


def test_a_frozen_table_is_read_between_steps(overspill, tmp_path):
    """A checkpoint samples every frozen parameter, and has the indexer's untrained factors."""
    flags = {"lora_rank": 2, "lora_target_modules": "all-linear", "max_steps": 3, "save_steps": 2}
    folder, out = models.folder("qwen4_moe_text"), tmp_path / "out"
    parity.train(overspill, folder, ROWS, out, **flags)
    expected = parity.read_weights(out)
    parity.drop_export(out)
    parity.train(overspill, folder, ROWS, out, resume=True, **flags)
    torch.testing.assert_close(parity.read_weights(out), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ple_layer_ids": [2]}, "layers of linear_attention"),
        ({"ple_layer_ids": [0]}, "counted from 1"),
        ({"eos_token_id": []}, "needs such a token"),
        ({"ple_embed_dim": 37}, "do not divide 37"),
        ({"ngram_vocab_size_base": 2**30}, "Overspill takes 1073741824"),
    ],
)
def test_refusals_of_n_grams(overspill, tmp_path, changes, words):
    folder = models.copy(models.folder("qwen4_moe_text"), tmp_path / "model", **changes)
    assert words in overspill("generate", folder, dry_run=True, status=1).stderr


@pytest.mark.parametrize("stage", [1, 3])
def test_ranks_share_a_table_in_parts(on, tmp_path, stage):
    """Only one rank has a row long enough to choose its keys."""
    folder, rows = models.folder("qwen4_moe_text"), models.rows([40, 5, 7, 3])
    flags = {"per_device_train_batch_size": 2, "zero_stage": stage}
    _, ours = parity.our_gradients(on(2), folder, rows, tmp_path / "out", **flags)
    parity.assert_tensors_agree(ours, parity.torch_gradients(models.load(folder), rows)[1])
