"""What an adapter holds beside its factors, and how it names them, against PEFT."""

import dataclasses
import json
import shutil
import warnings

import models
import parity
import peft
import pytest
import torch
import transformers
import xxhash
from vocabularies import byte_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS = parity.mask_prompts(models.rows([40, 5, 13], vocabulary=200))
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def folder_of(name):
    return models.multimodal_folder() if name == "multimodal" else models.folder(name)


def load_base(folder, vocabulary=None):
    model = models.load(folder)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def save_adapter(folder, path, vocabulary=None, embeddings="auto", **settings):
    """One in which every tensor that can be saved differs from the model's."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **settings)
    model = peft.get_peft_model(load_base(folder, vocabulary), config)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(path, save_embedding_layers=embeddings)
    return path


def load_adapter(folder, path, vocabulary=None):
    base = load_base(folder, vocabulary)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return peft.PeftModel.from_pretrained(base, path, is_trainable=True).eval()


def loss_of(model, rows=ROWS):
    return pytest.approx(parity.mean_loss(model, rows)[0].item(), rel=1e-5)


def our_loss(overspill, folder, scratch, **flags):
    return parity.evaluate(overspill, folder, ROWS, scratch, **flags)["loss"]


# ---- Settings

OBEYED = {"r", "lora_alpha", "lora_dropout", "use_rslora", "target_modules", "exclude_modules"}
OBEYED |= {"modules_to_save", "ensure_weight_tying"}
OBEYED |= {"target_parameters", "rank_pattern", "alpha_pattern"}
WITHOUT_EFFECT = {
    "base_model_name_or_path": "other",
    "revision": "v2",
    "peft_version": "0.1.0",
    "auto_mapping": {"base_model_class": "Other"},
    "inference_mode": False,
    "fan_in_fan_out": True,
    "megatron_core": "other",
    "qalora_group_size": 4,
    "eva_config": {"rho": 1.5},
    "runtime_config": {"ephemeral_gpu_offload": False},
    "layers_pattern": [],
}


def test_every_setting_is_obeyed_refused_or_without_effect(overspill, tmp_path):
    folder = models.folder("llama")
    adapter = save_adapter(folder, tmp_path / "adapter")
    saved = (adapter / CONFIG).read_text()
    fields = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    for key in fields - OBEYED - WITHOUT_EFFECT.keys():
        (adapter / CONFIG).write_text(json.dumps(json.loads(saved) | {key: "on"}))
        result = overspill("generate", folder, adapter=adapter, dry_run=True, status=1)
        assert f'{key} is "on"' in result.stderr
    (adapter / CONFIG).write_text(json.dumps(json.loads(saved) | WITHOUT_EFFECT))
    expected = loss_of(load_adapter(folder, adapter))
    assert our_loss(overspill, folder, tmp_path, adapter=adapter) == expected


# ---- Whole tensors

BOTH = ["embed_tokens", "lm_head"]
WHOLE = {
    "embeddings": ("llama", {"embeddings": True}),
    "tied embeddings": ("qwen3", {"embeddings": True}),
    "grown": ("llama", {"vocabulary": 230, "modules_to_save": BOTH}),
    "grown, tied": ("gpt2", {"vocabulary": 230}),
    "grown, tied, head": ("qwen3", {"vocabulary": 230, "modules_to_save": ["lm_head"]}),
    "shrunk": ("qwen2", {"vocabulary": 205}),
    "tied, head": ("qwen3", {"modules_to_save": ["lm_head"]}),
    "tied, embedding": ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    "kept tied": ("qwen3", {"modules_to_save": BOTH, "ensure_weight_tying": True}),
    "norms": ("llama", {"modules_to_save": ["norm", "input_layernorm"]}),
    "a module": ("gpt2", {"modules_to_save": ["1.mlp", "ln_f"], "target_modules": ["c_proj"]}),
    "multimodal": (
        "multimodal",
        {"modules_to_save": [*BOTH, "multi_modal_projector"], "target_modules": ["q_proj"]},
    ),
}


@pytest.mark.parametrize("case", WHOLE)
def test_whole_tensors_are_run_merged_and_trained(overspill, tmp_path, case):
    name, settings = WHOLE[case]
    folder, vocabulary = folder_of(name), settings.get("vocabulary")
    adapter = save_adapter(folder, tmp_path / "adapter", **settings)
    model = load_adapter(folder, adapter, vocabulary)
    rows = [*ROWS, {"input_ids": [5, (vocabulary or 200) - 1, 7]}]
    outputs = parity.generate(overspill, folder, rows, tmp_path, 3, adapter=adapter)
    parity.assert_greedy(model, outputs, 3)

    overspill("merge", folder, adapter=adapter, output_dir=tmp_path / "merged")
    merged = models.load(tmp_path / "merged")
    assert parity.mean_loss(merged, rows)[0].item() == loss_of(model, rows)
    is_tied = merged.lm_head.weight is merged.get_input_embeddings().weight
    assert merged.config.tie_word_embeddings == is_tied

    flags = parity.LINEAR_STEP | {"per_device_train_batch_size": len(rows), "adapter": adapter}
    (step,) = parity.train(overspill, folder, rows, tmp_path / "tuned", **flags)
    assert step["loss"] == loss_of(model, rows)
    tuned = dict(load_adapter(folder, tmp_path / "tuned", vocabulary).named_parameters())
    _, gradients = parity.torch_gradients(model, rows)
    gradients = {name: value for name, value in gradients.items() if value is not None}
    before = dict(model.named_parameters())
    ours = {name: (before[name] - tuned[name]) / parity.GAIN for name in gradients}
    parity.assert_tensors_agree(ours, gradients)
    for name, value in before.items():
        if not (value.requires_grad or "original_module" in name or "vision_tower" in name):
            assert torch.equal(tuned[name], value), name


def test_whole_tensors_over_quantized_weights_and_a_checkpoint(overspill, tmp_path):
    folder = models.folder("qwen3")
    adapter = save_adapter(folder, tmp_path / "adapter", 230, modules_to_save=["lm_head", "norm"])
    flags = {"adapter": adapter, "quantize": "int8"}
    exact = parity.mean_loss(load_adapter(folder, adapter, 230), ROWS)[0].item()
    assert our_loss(overspill, folder, tmp_path, **flags) == pytest.approx(exact, rel=2e-3)

    flags |= {"max_steps": 3, "save_steps": 2, "dtype": "bf16", "learning_rate": 0.01}
    parity.train(overspill, folder, ROWS, tmp_path / "whole", **flags)
    shutil.copytree(tmp_path / "whole/checkpoint-2", tmp_path / "resumed/checkpoint-2")
    parity.train(overspill, folder, ROWS, tmp_path / "resumed", resume=True, **flags)
    whole, resumed = (tmp_path / each / WEIGHTS for each in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()
    assert parity.mean_loss(load_adapter(folder, whole.parent, 230), ROWS)[0] < exact - 0.1


def test_one_grown_table_alone_is_refused(overspill, tmp_path):
    adapter = save_adapter(models.folder("llama"), tmp_path / "adapter", 230)
    models.edit_tensors(
        adapter / WEIGHTS, lambda old: {n: t for n, t in old.items() if "lm_head" not in n}
    )
    result = overspill("generate", models.folder("llama"), adapter=adapter, dry_run=True, status=1)
    assert "no base_model.model.lm_head.weight" in result.stderr


# ---- Names


def rename(file, old, new):
    models.edit_tensors(file, lambda all: {n.replace(old, new): t for n, t in all.items()})


@pytest.mark.parametrize(
    ("targets", "modules"),
    [
        ("all-linear", 14),
        ("q_proj,v_proj", 4),
        (r".*language_model\.layers\.1\.mlp\..*_proj", 3),
        (r"model\.layers\.1\.mlp\..*_proj", 3),
    ],
)
def test_peft_loads_our_multimodal_adapter(overspill, tmp_path, targets, modules):
    folder, adapter = models.multimodal_folder(), tmp_path / "adapter"
    flags = {"lora_rank": 2, "lora_target_modules": targets, "learning_rate": 0.02, "max_steps": 3}
    log = parity.train(overspill, folder, ROWS, adapter, **flags)
    model = load_adapter(folder, adapter)
    assert parity.read_weights(adapter).keys() == peft.get_peft_model_state_dict(model).keys()
    assert len(parity.read_weights(adapter)) == 2 * modules
    assert our_loss(overspill, folder, tmp_path, adapter=adapter) == loss_of(model)
    assert log[0]["loss"] != loss_of(model)


# Each tensor's name has the stem, and so has the expression. The last is how we once wrote them.
@pytest.mark.parametrize("stem", ["model.language_model.", "language_model.model.", "model."])
def test_every_naming_of_a_multimodal_adapter_opens(overspill, tmp_path, stem):
    folder, usual = models.multimodal_folder(), "model.language_model."
    targets = r"{}layers\.1\..*[qv]_proj|.*vision_tower.*k_proj"
    adapter = save_adapter(folder, tmp_path / "adapter", target_modules=targets.format(usual))
    expected = loss_of(load_adapter(folder, adapter))
    rename(adapter / WEIGHTS, usual, stem)
    models.edit_json(adapter / CONFIG, target_modules=targets.format(stem))
    assert our_loss(overspill, folder, tmp_path, adapter=adapter) == expected
    parity.train(overspill, folder, ROWS, tmp_path / "out", adapter=adapter, learning_rate=1e-12)
    assert parity.mean_loss(load_adapter(folder, tmp_path / "out"), ROWS)[0].item() == expected


def test_further_training_keeps_what_the_adapter_has_for_images(overspill, tmp_path):
    folder, saved = models.multimodal_folder(), ["multi_modal_projector", "layer_norm1"]
    adapter = save_adapter(
        folder, tmp_path / "adapter", target_modules=["q_proj", "fc1"], modules_to_save=saved
    )
    parity.train(overspill, folder, ROWS, tmp_path / "out", adapter=adapter, learning_rate=0.01)
    image = torch.randn(1, 3, 28, 28)
    base, before, after = (
        model.get_image_features(image).pooler_output
        for model in (
            load_base(folder),
            *(load_adapter(folder, each) for each in (adapter, tmp_path / "out")),
        )
    )
    assert torch.equal(after, before)
    assert not torch.allclose(after, base)

    whole = save_adapter(
        folder, tmp_path / "whole", modules_to_save=["patch_embedding"], target_modules=["q_proj"]
    )
    parity.train(overspill, folder, ROWS, tmp_path / "again", adapter=whole)
    before, after = (parity.read_weights(each) for each in (whole, tmp_path / "again"))
    (name,) = (name for name in before if name.endswith("patch_embedding.weight"))
    assert torch.equal(after[name], before[name])


def test_a_merge_adapts_the_tower_too(overspill, tmp_path):
    folder, targets = models.multimodal_folder(), ["q_proj", "fc1", "patch_embedding"]
    saved = ["multi_modal_projector", "layer_norm1"]
    adapter = save_adapter(folder, tmp_path / "lora", target_modules=targets, modules_to_save=saved)
    overspill("merge", folder, adapter=adapter, output_dir=tmp_path / "merged")
    expected = load_adapter(folder, adapter).merge_and_unload().state_dict()
    torch.testing.assert_close(models.load(tmp_path / "merged").state_dict(), expected)

    rename(adapter / WEIGHTS, "layers.0.mlp.fc1", "layers.7.mlp.fc1")
    result = overspill("merge", folder, adapter=adapter, output_dir=tmp_path / "no", status=1)
    assert "layers.7.mlp.fc1.lora_A.weight, which fits no tensor" in result.stderr


def forget_config(checkpoint):
    """The first checkpoints did not record the model's config."""
    state, sums = checkpoint / "state.json", checkpoint / "checksums.xxh128"
    before = xxhash.xxh3_128_hexdigest(state.read_bytes())
    models.edit_json(state, model_config=None)
    sums.write_text(sums.read_text().replace(before, xxhash.xxh3_128_hexdigest(state.read_bytes())))


def test_a_checkpoint_with_the_text_models_names_goes_on(open_engine, tmp_path):
    """Factors on a multimodal folder were once named as they still are on its text model."""
    text = shutil.copytree(models.multimodal_folder(), tmp_path / "text")
    config = json.loads((text / "config.json").read_text())
    (text / "config.json").write_text(json.dumps(config["text_config"]))
    options = {"lora_rank": 2, "max_steps": 2, "learning_rate": 0.01}
    earlier, now = (open_engine(each, **options) for each in (text, models.multimodal_folder()))
    earlier.train_batch(ROWS)
    earlier.save_checkpoint(tmp_path / "checkpoint")
    assert not any("language_model" in n for n in parity.read_weights(tmp_path / "checkpoint"))
    forget_config(tmp_path / "checkpoint")
    now.load_checkpoint(tmp_path / "checkpoint")
    for engine, name in ((earlier, "earlier"), (now, "now")):
        engine.train_batch(ROWS)
        engine.save_pretrained(tmp_path / name)
    rename(tmp_path / "earlier" / WEIGHTS, ".layers.", ".language_model.layers.")
    expected, found = (parity.read_weights(tmp_path / name) for name in ("earlier", "now"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


# ---- Where it lies


def test_an_adapter_beside_a_model_is_applied(overspill, tmp_path):
    base = models.folder("llama")
    folder = save_adapter(base, models.copy(base, tmp_path / "model"))
    assert our_loss(overspill, folder, tmp_path) == loss_of(models.load(folder))
    assert our_loss(overspill, base, tmp_path) != loss_of(models.load(folder))
    assert our_loss(overspill, folder, tmp_path, adapter=folder) == loss_of(models.load(folder))

    parity.train(overspill, folder, ROWS, tmp_path / "tuned", max_steps=1, learning_rate=0.01)
    tuned = load_adapter(base, tmp_path / "tuned")
    assert our_loss(overspill, folder, tmp_path, adapter=tmp_path / "tuned") == loss_of(tuned)


def cache_snapshot(cache, repository, source):
    commit, root = "c" * 40, cache / f"models--{repository.replace('/', '--')}"
    shutil.copytree(source, root / "snapshots" / commit)
    (root / "refs").mkdir()
    (root / "refs/v2").write_text(commit)


def test_a_repositorys_adapter_is_applied_to_the_base_that_it_names(overspill, tmp_path):
    base, hub = models.folder("llama"), tmp_path / "hub"
    adapter = save_adapter(base, tmp_path / "adapter")
    tuned = load_adapter(base, adapter)
    expected = loss_of(tuned)
    tuned.merge_and_unload().save_pretrained(adapter)
    models.edit_json(adapter / CONFIG, base_model_name_or_path="owner/base", revision="v2")
    cache_snapshot(hub, "owner/base", base)
    cache_snapshot(hub, "owner/tuned", adapter)
    env = {"HF_HUB_CACHE": hub, "HF_HUB_OFFLINE": "1"}
    assert our_loss(overspill, "owner/tuned@v2", tmp_path, env=env) == expected


def test_the_bases_revision_is_a_key_of_its_own(overspill, tmp_path):
    cache_snapshot(tmp_path / "hub", "owner/name", models.folder("llama"))
    local = models.copy(models.folder("llama"), tmp_path / "name@v2")
    env = {"HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": "1"}
    for base, expected in (("owner/name@v2", ("owner/name", "v2")), (local, (str(local), None))):
        out = tmp_path / f"out-{expected[1]}"
        parity.train(overspill, base, ROWS, out, lora_rank=2, max_steps=1, env=env)
        config = peft.PeftConfig.from_pretrained(out)
        assert (config.base_model_name_or_path, config.revision) == expected


# ---- Its text

CHAT = [{"role": "user", "content": "hi"}]
MODELS_TEMPLATE = "{% for m in messages %}model {{ m.content }}{{ eos_token }}{% endfor %}"
OWN_TEMPLATE = "{% for m in messages %}own {{ m.content }}{{ eos_token }}{% endfor %}"
SETTINGS = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "#"}


def write_text_files(folder, template=None, inline=False, swapped=False, vocabulary=False):
    settings = dict(SETTINGS) if vocabulary else {}
    if vocabulary:
        words = json.loads(byte_tokenizer().to_str())
        ids = words["model"]["vocab"]
        if swapped:
            ids["h"], ids["i"] = ids["i"], ids["h"]
        (folder / "tokenizer.json").write_text(json.dumps(words))
    if template and inline:
        settings["chat_template"] = template
    elif template:
        (folder / "chat_template.jinja").write_text(template)
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def chat_ids(folder, template=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(CHAT, chat_template=template, return_dict=False)


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize(
    ("own_template", "own_tokenizer"), [(True, True), (True, False), (False, True)]
)
def test_an_adapter_brings_its_text(overspill, tmp_path, inline, own_template, own_tokenizer):
    folder = models.with_byte_tokens(tmp_path / "model")
    write_text_files(folder, MODELS_TEMPLATE, inline != own_template, vocabulary=True)
    adapter = save_adapter(folder, tmp_path / "adapter")
    template = OWN_TEMPLATE if own_template else None
    write_text_files(adapter, template, inline, swapped=True, vocabulary=own_tokenizer)
    expected = chat_ids(adapter if own_tokenizer else folder, template or MODELS_TEMPLATE)
    assert expected != chat_ids(folder)

    def answer(row, **flags):
        (output,) = parity.generate(overspill, folder, [row], tmp_path, 3, adapter=adapter, **flags)
        return output["logprobs"]

    assert answer({"messages": CHAT}) == answer({"input_ids": expected})
    assert answer({"messages": CHAT}, tokenizer=folder) == answer({"input_ids": chat_ids(folder)})
    overspill("merge", folder, adapter=adapter, output_dir=tmp_path / "merged")
    assert chat_ids(tmp_path / "merged") == expected


def test_a_chat_uses_the_adapters_text(overspill, tmp_path):
    folder = models.with_byte_tokens(tmp_path / "model")
    write_text_files(folder, MODELS_TEMPLATE, vocabulary=True)
    adapter = save_adapter(folder, tmp_path / "adapter")
    write_text_files(adapter, OWN_TEMPLATE, swapped=True, vocabulary=True)
    flags = {"adapter": adapter, "max_new_tokens": 24}
    row = json.dumps({"input_ids": chat_ids(adapter)})
    (expected,) = overspill("generate", folder, "--input", "-", input=row, **flags).rows
    reply = overspill("chat", folder, input="hi\n", **flags).stdout
    assert reply.split() == expected["generated_text"].split()
    assert reply != overspill("chat", folder, input="hi\n", tokenizer=folder, **flags).stdout


def test_settings_that_change_the_end_token_need_their_tokenizer(overspill, text_model, tmp_path):
    adapter = save_adapter(text_model, tmp_path / "adapter")
    (adapter / "tokenizer_config.json").write_text('{"eos_token": {"content": "!"}}')
    result = overspill("generate", text_model, adapter=adapter, prompt="a", status=1)
    assert "eos_token to !" in result.stderr


@pytest.mark.parametrize("source", ["generation_config", "tokenizer"])
def test_an_adapter_brings_its_end_tokens(overspill, text_model, tmp_path, source):
    adapter, row = save_adapter(text_model, tmp_path / "adapter"), {"input_ids": [9, 8, 7]}
    end = int(load_adapter(text_model, adapter)(torch.tensor([[9, 8, 7]])).logits[0, -1].argmax())
    if source == "tokenizer":
        shutil.copy(text_model / "tokenizer.json", adapter)
        settings = {"eos_token": byte_tokenizer().id_to_token(end)}
        (adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    else:
        (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))

    def reason(folder, **flags):
        prompts = models.write_rows(tmp_path / "prompts.jsonl", [row])
        (output,) = overspill(
            "generate", folder, "--input", prompts, max_new_tokens=2, **flags
        ).rows
        return output["finish_reason"]

    with_the_models = "length" if source == "tokenizer" else "stop"
    assert reason(text_model, adapter=adapter, tokenizer=text_model) == with_the_models
    other = shutil.copytree(adapter if source == "tokenizer" else text_model, tmp_path / "other")
    assert reason(text_model, adapter=adapter, tokenizer=other) == "stop"
    assert reason(text_model, adapter=adapter) == "stop"
    overspill("merge", text_model, adapter=adapter, output_dir=tmp_path / "merged")
    assert reason(tmp_path / "merged") == "stop"
