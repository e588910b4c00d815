"""The model that runs is the one in the folder, as transformers reads it."""

import json
import os
import shutil

import models
import parity
import pytest
import torch
from command import errors_in, read_until

ROWS = models.rows([30, 5])
SINGLE = "model.safetensors"


def with_head(source, target, make_head):
    """A copy of a tied model that also stores a head."""

    def add(tensors):
        (name,) = (n for n in tensors if n.endswith(("embed_tokens.weight", "wte.weight")))
        return tensors | {"lm_head.weight": make_head(tensors[name].clone())}

    models.edit_tensors(models.copy(source, target) / SINGLE, add)
    return target


def assert_same_loss(overspill, folder, scratch):
    """Returns our messages."""
    data = models.write_rows(scratch / "rows.jsonl", ROWS)
    result = overspill("eval", folder, data=data, dtype="f32")
    expected = parity.mean_loss(models.load(folder), ROWS)[0].item()
    assert result.rows[0]["loss"] == pytest.approx(expected, rel=1e-5)
    return result.stderr


def nudge_last(head):
    head[-1, -1] = head[-1, -1].nextafter(torch.tensor(9.0))
    return head


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "multimodal"])
def test_own_head_is_used_though_the_config_says_tied(overspill, tmp_path, name):
    source = models.multimodal_folder() if name == "multimodal" else models.folder(name)
    folder = with_head(source, tmp_path / "model", lambda head: head.flip(0))
    assert "not tied" in assert_same_loss(overspill, folder, tmp_path)


def test_own_head_is_trained_and_exported_apart(overspill, tmp_path):
    folder = with_head(models.folder("qwen3"), tmp_path / "model", lambda head: head.flip(0))
    _, ours = parity.our_gradients(overspill, folder, ROWS, tmp_path / "out")
    parity.assert_tensors_agree(ours, parity.torch_gradients(models.load(folder), ROWS)[1])
    assert not json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize(
    ("dtype", "make_head", "tied"),
    [("f32", torch.clone, True), ("bf16", torch.Tensor.float, True), ("f32", nudge_last, False)],
)
def test_a_stored_head_is_compared_exactly(overspill, tmp_path, dtype, make_head, tied):
    folder = with_head(models.folder("qwen3", dtype), tmp_path / "model", make_head)
    reference = models.load(folder)
    assert (reference.lm_head.weight is reference.model.embed_tokens.weight) == tied
    parity.train(overspill, folder, ROWS, tmp_path / "out", max_steps=1)
    assert ("lm_head.weight" not in parity.read_weights(tmp_path / "out")) == tied


@pytest.mark.parametrize("layout", ["single", "sharded"])
def test_transformers_weights_names_the_file(overspill, tmp_path, layout):
    usual = SINGLE + (".index.json" if layout == "sharded" else "")
    named = usual.replace("model", "best")
    folder = models.copy(
        models.folder("llama", layout=layout), tmp_path / "model", transformers_weights=named
    )
    (folder / usual).rename(folder / named)
    shutil.copy(models.folder("llama") / SINGLE, folder)
    models.edit_tensors(folder / SINGLE, lambda tensors: {n: -t for n, t in tensors.items()})
    assert_same_loss(overspill, folder, tmp_path)

    for name in ("absent.safetensors", "../model/model.safetensors", "pytorch_model.bin"):
        models.edit_json(folder / "config.json", transformers_weights=name)
        result = overspill("eval", folder, data=tmp_path / "rows.jsonl", status=1)
        assert "transformers_weights" in result.stderr


def test_unused_tensors_are_named(overspill, tmp_path):
    folder = models.copy(models.folder("llama"), tmp_path / "model", num_hidden_layers=1)
    messages = assert_same_loss(overspill, folder, tmp_path)
    assert "does not use: model.layers.1.input_layernorm.weight" in messages
    assert "and 4 more" in messages


def test_harmless_tensors_are_not_named(overspill, tmp_path):
    folder = with_head(models.folder("gpt2"), tmp_path / "model", torch.clone)
    names = ["transformer.h.0.attn.bias", "h.1.attn.masked_bias", "h.0.rotary_emb.inv_freq"]
    models.edit_tensors(folder / SINGLE, lambda old: old | dict.fromkeys(names, torch.ones(1)))
    for each in (folder, models.multimodal_folder()):
        assert "does not use" not in assert_same_loss(overspill, each, tmp_path)


@pytest.mark.parametrize(("in_place", "device"), [(True, "nvme"), (False, "nvme"), (True, "none")])
def test_weights_that_change_under_a_job(overspill, tmp_path, in_place, device):
    folder = models.copy(models.folder("llama"), tmp_path / "model")
    newer = models.copy(folder, tmp_path / "newer") / SINGLE
    models.edit_tensors(newer, lambda tensors: {n: -t for n, t in tensors.items()})
    os.utime(folder / SINGLE, (0, 0))
    # The rows are too large for the pipe, so the job cannot end before the test reads them.
    rows = [row | {"padding": "x" * 50_000} for row in models.rows([3] * 30)]
    prompts = models.write_rows(tmp_path / "prompts.jsonl", rows)
    flags = {
        "batch_size": 1,
        "max_new_tokens": 2,
        "deepspeed": json.dumps({"zero_optimization": {"offload_param": {"device": device}}}),
    }
    expected = overspill("generate", folder, "--input", prompts, **flags).stdout.splitlines()
    with overspill.start("generate", folder, "--input", prompts, **flags) as job:
        read_until(job.stdout, "{")
        if in_place:
            with open(folder / SINGLE, "r+b") as file:
                file.write(newer.read_bytes())
        else:
            newer.replace(folder / SINGLE)
        given, errors = job.stdout.read().splitlines(), errors_in(job.stderr.read())
    assert given == expected[1 : len(given) + 1 if in_place else None]
    assert job.returncode == in_place
    assert all(f"{SINGLE} changed while it was in use" in error for error in errors)
    assert len(errors) == in_place
