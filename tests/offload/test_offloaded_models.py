"""Loading, running and saving a transformers model under a budget."""

import os
import shutil

import models
import peft
import pytest
import torch
import transformers
from offloading import (
    CONFIGS,
    MIB,
    TIGHT,
    assert_equal,
    batch,
    class_of,
    load,
    optimizer_of,
    saved,
    train,
    weights_of,
)
from safetensors.torch import load_file

from overspill import InputError, UnsupportedError
from overspill.torch import _saving, from_pretrained, is_offloaded, usage

SMALL = {"memory": "7MiB", "threads": 1}


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CONFIGS)
def test_weights_are_renamed_fused_and_cast_without_leaving_their_files(name, stored):
    for dtype in "auto", torch.float32, torch.float16:
        model = from_pretrained(saved(name, stored), class_of(name), dtype=dtype, **SMALL)
        plain = class_of(name).from_pretrained(saved(name, stored), dtype=dtype)
        assert type(model) is type(plain) and all(map(is_offloaded, model.parameters()))
        assert usage(model)["disk_read_bytes"] == usage(model)["disk_bytes"] == 0
        assert len(list(model.parameters())) == len(list(plain.parameters()))
        assert_equal(weights_of(model), plain.state_dict())


@pytest.mark.parametrize("layout", ["sharded", "bin"])
def test_other_layouts_and_a_new_head(layout):
    def classifier(load, **options):
        torch.manual_seed(0)
        return weights_of(load(path, num_labels=3, **options))

    path, kind = models.folder("gpt2", "bf16", layout), transformers.GPT2ForSequenceClassification
    ours = classifier(from_pretrained, model_class=kind, device_map="auto", **TIGHT)
    assert_equal(ours, classifier(kind.from_pretrained))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CONFIGS)
def test_generation_gives_the_bits_of_transformers(name, mode):
    def generate(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "num_beams": 2}
        with mode():
            result = model.generate(batch(0, 5)["input_ids"], max_new_tokens=4, **options)
        return result.sequences, result.logits

    assert_equal(generate(load(name, SMALL)), generate(load(name)))


def test_a_pipeline_takes_the_model(tmp_path):
    path = models.with_byte_tokens(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    ours, theirs = (
        transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
        for model in (from_pretrained(path, **TIGHT), str(path))
    )
    options = {"max_new_tokens": 8, "do_sample": False}
    assert ours("Hello", **options) == theirs("Hello", **options)
    assert all(map(is_offloaded, ours.model.parameters()))


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
def test_only_the_rows_and_experts_that_tokens_choose_are_read(small_pieces, implementation):
    model = load("mixtral", TIGHT, experts_implementation=implementation)
    with torch.no_grad():
        model.model(torch.tensor([[7]]))
    sizes = {name: each.nbytes for name, each in model.model.named_parameters()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    dense = sum(sizes.values()) - experts - sizes["embed_tokens.weight"]
    # The head may have been read ahead, and each read takes a disk block more.
    wanted = dense + experts * 2 / 12
    assert wanted < usage(model)["disk_read_bytes"] < 1.3 * (wanted + model.lm_head.weight.nbytes)


def test_passes_are_read_ahead(small_pieces):
    model = load("llama", TIGHT, dtype=torch.float64)
    model.generate(torch.tensor([[7]]), max_new_tokens=8)
    used = usage(model)
    assert used["read_ahead_bytes"] > 0.5 * used["disk_read_bytes"] > 2 * MIB


def files_in(path):
    return {each.name: each.read_bytes() for each in path.iterdir()}


@pytest.mark.parametrize("name", CONFIGS)
def test_what_is_saved_is_what_transformers_saves(folder, name):
    source = files_in(saved(name))
    for budget, target in (SMALL, "ours"), (None, "theirs"):
        train(model := load(name, budget), optimizer_of(model), [0])
        model.save_pretrained(folder / target)
    ours, theirs = files_in(folder / "ours"), files_in(folder / "theirs")
    assert ours | {"model.safetensors": 0} == theirs | {"model.safetensors": 0}
    assert_equal(*(load_file(folder / each / "model.safetensors") for each in ("ours", "theirs")))
    assert files_in(saved(name)) == source


def test_a_save_over_the_models_own_files_is_whole_or_absent(folder, monkeypatch):
    path = shutil.copytree(saved("llama"), folder / "model")
    (path / "notes.txt").write_text("mine")
    model, before, write = from_pretrained(path, **SMALL), files_in(path), _saving._write
    model.model.norm.weight.data += 1

    def interrupted(tensors, file, metadata):
        write(tensors, file, metadata)
        if "00002" in file.name:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_saving, "_write", interrupted)
        model.save_pretrained(path, max_shard_size="1MB")
    assert files_in(path) == before
    for size, files in ("1MB", 7), ("1GB", 4):
        model.save_pretrained(path, max_shard_size=size)
        assert len(os.listdir(path)) == files
        assert_equal(class_of("llama").from_pretrained(path).state_dict(), weights_of(model))


def test_peft_saves_loads_and_merges(folder):
    def merged(budget):
        torch.manual_seed(0)
        model = peft.get_peft_model(load("llama", budget), peft.LoraConfig())
        train(model, optimizer_of(model), range(2))
        model.save_pretrained(folder / "adapter")
        model = peft.PeftModel.from_pretrained(load("llama", budget), folder / "adapter")
        model.merge_and_unload().save_pretrained(folder / "merged")
        return load_file(folder / "merged/model.safetensors")

    assert_equal(merged(SMALL), merged(None))


def test_broken_and_changed_files_are_named(folder):
    path = shutil.copytree(saved("llama"), folder / "model")
    with pytest.raises(UnsupportedError, match="device_map"):
        from_pretrained(path, device_map={"model": 0, "lm_head": "cpu"})
    model = from_pretrained(path, **SMALL)
    os.truncate(path / "model.safetensors", MIB)
    with pytest.raises(InputError, match="changed while it was in use"):
        model(**batch(0))
    with pytest.raises(InputError, match="safetensors is not a whole"):
        from_pretrained(path, **SMALL)
    assert not any(map(is_offloaded, load("llama").parameters()))
