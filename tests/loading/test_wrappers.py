"""Multimodal folders and draft layers: the text model runs, and an export keeps the rest."""

import functools
import json
import re
import struct

import models
import parity
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from vocabularies import byte_tokenizer

ROWS = parity.mask_prompts(models.rows([20, 5], vocabulary=200))
SINGLE = "model.safetensors"
PROCESSORS = ["processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"]
CONSTANT = r"layer_scalar|\.indexer\.|layer_multipliers|ngram_heads_"


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory):
    @functools.cache
    def folder(name):
        if name == "gemma3":
            return models.multimodal_folder()
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        vision |= {"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 8}
        text = models.folder("mistral" if name == "mistral3" else f"{name}_text")
        if name.startswith("qwen"):
            vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
            vision |= {"out_hidden_size": 60, "num_position_embeddings": 4, "patch_size": 2}
        if name == "gemma4_unified":
            vision = {
                "mm_embed_dim": 8,
                "output_proj_dims": 8,
                "mm_posemb_size": 4,
                "patch_size": 2,
            }
        config = transformers.AutoConfig.for_model(
            name,
            text_config=json.loads((text / "config.json").read_text()),
            vision_config=vision | {"image_size": 28, "position_embedding_size": 4},
            tie_word_embeddings=name.startswith("gemma4"),
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
        models.randomize(model)
        path = tmp_path_factory.mktemp(name)
        model.save_pretrained(path)
        return path

    return folder


def load(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32, experts_implementation="eager"
    )
    assert not any(report.values())
    return model


def assert_same_loss(overspill, folder, model, scratch, **flags):
    ours = parity.evaluate(overspill, folder, ROWS, scratch, **flags)["loss"]
    assert ours == pytest.approx(parity.mean_loss(model, ROWS)[0].item(), rel=1e-5)


def entries(file):
    """Each tensor's type, shape and bytes."""
    data = file.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {
        name: (each["dtype"], each["shape"], data[start:][slice(*each["data_offsets"])])
        for name, each in header.items()
    }


def write_entries(file, tensors):
    header, data = {}, b""
    for name, (dtype, shape, content) in tensors.items():
        offsets = [len(data), len(data) + len(content)]
        header[name], data = (
            {"dtype": dtype, "shape": shape, "data_offsets": offsets},
            data + content,
        )
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + data)


def as_published(name):
    name = name.replace("model.language_model.", "language_model.model.")
    return name.removeprefix("model.").replace("lm_head.", "language_model.lm_head.")


@pytest.mark.parametrize("rename", [None, as_published, str])
@pytest.mark.parametrize("name", ["gemma3", "mistral3"])
def test_an_export_is_the_same_wrapper(overspill, wrapped, tmp_path, name, rename):
    folder, out = models.copy(wrapped(name), tmp_path / "model"), tmp_path / "out"
    if rename:
        tensors = load(folder).named_parameters()
        models.edit_tensors(folder / SINGLE, lambda _: {rename(n): t.data for n, t in tensors})
    for each in PROCESSORS:
        (folder / each).write_text(json.dumps({"name": each}))
    (step,) = parity.train(overspill, folder, ROWS, out, max_steps=1, learning_rate=0.01)
    assert step["loss"] == pytest.approx(parity.mean_loss(load(folder), ROWS)[0].item(), rel=1e-5)
    before, after = entries(folder / SINGLE), entries(out / SINGLE)
    assert after.keys() == before.keys()
    for each in before:
        assert (after[each] != before[each]) == ("language_model" in each or "lm_head" in each)
    for each in PROCESSORS:
        assert (out / each).read_bytes() == (folder / each).read_bytes()
    assert load(out).config.model_type == name
    assert_same_loss(overspill, out, load(out), tmp_path)


@pytest.mark.parametrize(
    "name", ["gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe"]
)
def test_only_the_text_model_is_trained(overspill, wrapped, tmp_path, name):
    folder, out = wrapped(name), tmp_path / "out"
    (step,) = parity.train(overspill, folder, ROWS, out, max_steps=1, learning_rate=0.01)
    assert step["loss"] == pytest.approx(parity.mean_loss(load(folder), ROWS)[0].item(), rel=1e-5)
    before, after = entries(folder / SINGLE), entries(out / SINGLE)
    assert after.keys() == before.keys()
    for each in before:
        is_text = "language_model" in each or "lm_head" in each
        assert (after[each] != before[each]) == (is_text and not re.search(CONSTANT, each))
    assert_same_loss(overspill, out, load(out), tmp_path)


@pytest.mark.parametrize("name", ["mistral3", "gemma4"])
def test_an_adapter_loads_in_peft_and_merges(overspill, wrapped, tmp_path, name):
    folder, adapter = wrapped(name), tmp_path / "adapter"
    parity.train(overspill, folder, ROWS, adapter, lora_rank=2, learning_rate=0.02, max_steps=2)
    model = peft.PeftModel.from_pretrained(load(folder), adapter)
    assert parity.read_weights(adapter).keys() == peft.get_peft_model_state_dict(model).keys()
    assert_same_loss(overspill, folder, model, tmp_path, adapter=adapter)
    overspill("merge", folder, adapter=adapter, output_dir=tmp_path / "merged")
    expected = model.merge_and_unload().state_dict()
    torch.testing.assert_close(load(tmp_path / "merged").state_dict(), expected)


def test_a_qwen_adapter_is_for_the_class_that_made_it(overspill, wrapped, tmp_path):
    """AutoModelForCausalLM gives the text model alone, whose modules have other names."""
    folder, ours, theirs = wrapped("qwen3_5"), tmp_path / "ours", tmp_path / "theirs"
    flags = {"learning_rate": 0.02, "max_steps": 2}
    parity.train(
        overspill, folder, ROWS, ours, lora_rank=2, lora_target_modules="all-linear", **flags
    )
    model = peft.PeftModel.from_pretrained(models.load(folder), ours)
    assert parity.read_weights(ours).keys() == peft.get_peft_model_state_dict(model).keys()
    assert_same_loss(overspill, folder, model, tmp_path, adapter=ours)

    config = peft.LoraConfig(r=2, target_modules=["in_proj_qkv", "q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(load(folder), config)
    model.save_pretrained(theirs)
    assert_same_loss(overspill, folder, model, tmp_path, adapter=theirs)


def test_a_qwen_head_may_be_tied_by_the_text_config_alone(overspill, wrapped, tmp_path):
    text = json.loads((wrapped("qwen3_5") / "config.json").read_text())["text_config"]
    folder = models.copy(
        wrapped("qwen3_5"),
        tmp_path / "model",
        without=["tie_word_embeddings"],
        text_config=text | {"tie_word_embeddings": True},
    )
    models.edit_tensors(folder / SINGLE, lambda old: {n: old[n] for n in old if "lm_head" not in n})
    assert_same_loss(overspill, folder, models.load(folder), tmp_path)


def test_without_a_generation_config_the_tokenizer_ends_a_turn(overspill, wrapped, tmp_path):
    folder = models.copy(wrapped("qwen3_5"), tmp_path / "model")
    (folder / "generation_config.json").unlink()
    rows = [{"input_ids": ROWS[0]["input_ids"]}]
    (endless,) = parity.generate(overspill, folder, rows, tmp_path, 3)
    tokenizer = byte_tokenizer()
    eos = tokenizer.id_to_token(endless["token_ids"][0])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=eos).save_pretrained(
        folder
    )
    flags = {"input": json.dumps(rows[0]), "dtype": "f32", "max_new_tokens": 3}
    (row,) = overspill("generate", folder, "--input", "-", **flags).rows
    assert (row["token_ids"], row["finish_reason"]) == (endless["token_ids"][:1], "stop")


def test_a_layer_that_borrows_keys_may_have_weights_for_them(overspill, wrapped, tmp_path):
    folder = models.copy(wrapped("gemma4"), tmp_path / "model")
    spare = {
        name.replace("layers.1.", "layers.4."): tensor
        for name, tensor in load_file(folder / SINGLE).items()
        if re.search(r"language_model.*layers\.1\.self_attn\.[kv]_", name)
    }
    assert len(spare) == 3
    models.edit_tensors(folder / SINGLE, lambda old: old | spare)
    data = models.write_rows(tmp_path / "rows.jsonl", ROWS)
    result = overspill("train", folder, data=data, output_dir=tmp_path / "out", max_steps=1)
    assert "does not use" not in result.stderr
    assert entries(tmp_path / "out" / SINGLE).keys() == entries(folder / SINGLE).keys()


def test_tensors_of_any_shape_and_type_are_copied(overspill, wrapped, tmp_path):
    folder = models.copy(wrapped("gemma3"), tmp_path / "model")
    odd = {
        "model.visual.scalar": ("F32", [], b"1234"),
        "model.visual.patches": ("BF16", [2, 1, 3, 1, 2], bytes(range(24))),
        "model.audio_tower.empty": ("F16", [0, 3, 2], b""),
        "model.embed_audio.flags": ("BOOL", [3], b"\1\0\1"),
        "model.embed_vision.complex": ("C64", [2], bytes(range(16))),
        "mtp.long": ("U8", [3, 1_000_003], bytes(range(3)) * 1_000_003),
    }
    before = entries(folder / SINGLE) | odd
    write_entries(folder / SINGLE, before)
    data = models.write_rows(tmp_path / "rows.jsonl", ROWS)
    result = overspill("train", folder, data=data, output_dir=tmp_path / "out", save_dtype="bf16")
    assert "does not use" not in result.stderr
    after = entries(tmp_path / "out" / SINGLE)
    for name, entry in before.items():
        assert after[name][0] == "BF16" if "language_model" in name else after[name] == entry


def test_towers_are_copied_from_a_pickle(overspill, wrapped, tmp_path):
    folder = models.copy(wrapped("gemma3"), tmp_path / "model")
    before, tensors = entries(folder / SINGLE), load_file(folder / SINGLE)
    (folder / SINGLE).unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    parity.train(overspill, folder, ROWS, tmp_path / "out", max_steps=1)
    after = entries(tmp_path / "out" / SINGLE)
    assert all(after[name] == before[name] for name in before if "language_model" not in name)

    torch.save(tensors | {"visual.turned": torch.ones(2, 3).T}, folder / "pytorch_model.bin")
    data = models.write_rows(tmp_path / "rows.jsonl", ROWS)
    result = overspill("train", folder, data=data, output_dir=tmp_path / "no", status=1)
    assert "visual.turned, which an export cannot copy" in result.stderr
    assert not (tmp_path / "no/log.jsonl").exists()


def test_the_layer_after_the_last_drafts(overspill, tmp_path):
    folder = models.copy(models.folder("glm4_moe"), tmp_path / "model")
    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    draft, stray = (f"model.layers.{layer}.eh_proj.weight" for layer in (layers, layers + 1))
    models.edit_tensors(
        folder / SINGLE, lambda old: old | {n: torch.randn(2, 3) for n in (draft, stray)}
    )
    data = models.write_rows(tmp_path / "rows.jsonl", ROWS)
    result = overspill("train", folder, data=data, output_dir=tmp_path / "out")
    assert f"does not use: {stray}\n" in result.stderr
    assert entries(tmp_path / "out" / SINGLE)[draft] == entries(folder / SINGLE)[draft]


def test_another_text_model_is_refused_by_name(overspill, wrapped, tmp_path):
    folder = models.copy(
        wrapped("mistral3"), tmp_path / "model", text_config={"model_type": "ministral3"}
    )
    message = overspill("generate", folder, dry_run=True, status=1).stderr
    assert 'text_config.model_type is "ministral3"' in message
    assert "overspill.torch" in message
