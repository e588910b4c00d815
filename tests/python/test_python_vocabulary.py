"""Growing the vocabulary, against transformers."""

import runpy
import sys

import models
import numpy as np
import parity
import pytest
import torch
import transformers
from command import ROOT
from safetensors.numpy import load_file

import overspill as osp

GROWN = models.VOCABULARY + 45
OLD_ROWS = models.rows([9, 14, 6])
NEW_ROWS = [*models.rows([11, 8], seed=1, vocabulary=GROWN), {"input_ids": [GROWN - 1] * 3}]


def grow(reference):
    """transformers draws the new rows within a hair of the mean."""
    reference.resize_token_embeddings(GROWN, mean_resizing=True)
    return reference


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt-350m", "qwen4_moe_text"])
def test_a_grown_model_trains_and_exports_as_transformers_does(open_engine, family, tmp_path):
    folder = models.folder(family)
    reference = grow(models.load(folder))
    engine = open_engine(folder, dtype="f32", **parity.LINEAR_STEP)
    with pytest.raises(osp.InputError, match="outside the model's vocabulary"):
        engine.evaluate(NEW_ROWS)
    engine.resize_token_embeddings(GROWN)
    assert engine.vocab_size == GROWN
    before = {
        name: torch.from_numpy(value).view_as(reference.get_parameter(name))
        for name, value in engine.named_parameters()
    }
    parity.assert_tensors_agree(before, dict(reference.named_parameters()))
    reference.load_state_dict(before, strict=False)  # without that hair

    loss, gradients = parity.torch_gradients(reference, NEW_ROWS)
    assert engine.train_batch(NEW_ROWS) == pytest.approx(loss, rel=parity.ROUNDING)
    engine.save_pretrained(tmp_path)
    tuned = models.load(tmp_path)
    ours = {name: (before[name] - value) / parity.GAIN for name, value in tuned.named_parameters()}
    parity.assert_tensors_agree(ours, gradients)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_8bit"])
def test_growing_between_steps_keeps_the_state(open_engine, tmp_path, optim):
    folder, flags = models.folder("llama", "bf16"), {"optim": optim, "learning_rate": 1e-3}
    engine = open_engine(folder, **flags)
    engine.train_batch(OLD_ROWS)
    engine.save_checkpoint(tmp_path / "before")
    engine.train_batch(OLD_ROWS)  # its update is still pending
    engine.resize_token_embeddings(GROWN)
    engine.save_checkpoint(tmp_path / "grown")
    with pytest.raises(osp.InputError, match="embed_tokens"):
        engine.load_checkpoint(tmp_path / "before")

    other = open_engine(folder, **flags)
    other.load_checkpoint(tmp_path / "before")
    other.train_batch(OLD_ROWS)
    other.save_checkpoint(tmp_path / "plain")
    for file in ("master.safetensors", "optimizer.safetensors"):
        grown = load_file(tmp_path / "grown" / file)
        for name, old in load_file(tmp_path / "plain" / file).items():
            assert np.array_equal(grown[name][: len(old)], old)
            assert file.startswith("master") or not grown[name][len(old) :].any()

    other.load_checkpoint(tmp_path / "grown")  # which grows it
    for _ in range(2):
        assert other.train_batch(NEW_ROWS) == engine.train_batch(NEW_ROWS)


def test_growing_before_fit_and_before_its_resumption(open_engine, tmp_path):
    def run(**flags):
        engine = open_engine(models.folder("qwen3"), max_steps=3, save_steps=2, **flags)
        engine.resize_token_embeddings(GROWN)
        return engine.fit(NEW_ROWS, tmp_path), (tmp_path / "model.safetensors").read_bytes()

    whole, weights = run()
    assert run(resume=True) == ([], weights)
    parity.drop_export(tmp_path)
    rest, again = run(resume=True)
    assert [step.loss for step in rest] == [whole[2].loss]
    assert again == weights


@pytest.mark.parametrize("flags", [{}, {"quantize": "int8"}, {"draft": "self"}], ids=str)
@pytest.mark.parametrize("used", [False, True])
def test_a_grown_model_writes_the_new_tokens(open_engine, flags, used):
    engine = open_engine(models.folder("llama"), opener=osp.init_inference, **flags)
    if used:
        engine.generate(OLD_ROWS, max_new_tokens=2)
    engine.resize_token_embeddings(GROWN)
    with pytest.raises(osp.UsageError, match="can only grow"):
        engine.resize_token_embeddings(GROWN - 1)
    first = engine.generate(NEW_ROWS[-1], max_new_tokens=1)[0]["token_ids"][0]
    louder = 2 * engine.get_parameter("lm_head.weight", slice(first, first + 1))
    engine.set_parameter("lm_head.weight", louder, slice(-1, None))
    assert engine.generate(NEW_ROWS[-1], max_new_tokens=4)[0]["token_ids"][0] == GROWN - 1
    # The first draft token is tried whenever a pass takes more than its bare arithmetic.
    assert "draft" not in flags or engine.report()["guesses"] > 0


def test_a_refusal_leaves_the_vocabulary_as_it_was(open_engine):
    folder = models.folder("llama")
    engine = open_engine(folder, dtype="f32", memory="64MiB", offload_dir="/dev/shm")
    with pytest.raises(osp.BudgetError, match="kept in RAM"):
        engine.resize_token_embeddings(1_000_000)
    assert engine.vocab_size == models.VOCABULARY
    expected = parity.mean_loss(models.load(folder), OLD_ROWS)[0].item()
    assert engine.evaluate(OLD_ROWS)["loss"] == pytest.approx(expected, rel=parity.ROUNDING)


def test_the_example_exports_the_new_tokenizer(overspill, text_model, tmp_path, monkeypatch):
    tuned = tmp_path / "tuned"
    monkeypatch.setenv("XDG_CACHE_HOME", str(overspill.cache))
    monkeypatch.setattr(sys, "argv", ["add_tokens.py", str(text_model), str(tuned)])
    runpy.run_path(ROOT / "examples/add_tokens.py")
    assert transformers.AutoTokenizer.from_pretrained(tuned)("<fog>")["input_ids"] == [256]
    embedding = models.load(tuned).get_input_embeddings().weight
    assert embedding.shape[0] == 257
    assert not torch.allclose(embedding[256], embedding[:256].mean(0), rtol=0, atol=2e-5)
    refusal = overspill("tokenize", tuned, "--input", "-", tokenizer=tmp_path, status=1).stderr
    assert "no folder with a tokenizer" in refusal


def test_it_grows_only_as_far_as_per_layer_embeddings_have_rows(open_engine):
    engine = open_engine(models.folder("gemma4_text", vocab_size_per_layer_input=220), dtype="f32")
    before = engine.evaluate(OLD_ROWS)["loss"]
    with pytest.raises(osp.UnsupportedError, match="has rows for 220 tokens"):
        engine.resize_token_embeddings(221)
    assert engine.evaluate(OLD_ROWS)["loss"] == before
    engine.resize_token_embeddings(220)
    assert engine.vocab_size == 220


def test_a_table_of_n_grams_is_read_whole_between_lora_steps(open_engine):
    folder = models.folder("qwen4_moe_text")
    name = "model.layers.0.ple.ple_embedding.ngram_embedding.weight"
    engine = open_engine(folder, lora_rank=2)
    engine.train_batch(OLD_ROWS)
    assert engine.get_parameter(name).tolist() == models.load(folder).get_parameter(name).tolist()
