"""GGUF files as models, against transformers and PEFT on the models that they were made from."""

import itertools
import json
import warnings

import gguf_files
import gguf_models
import models
import numpy as np
import parity
import peft
import pytest
import torch
import transformers
from gguf import GGML_QUANT_SIZES
from gguf_models import Type
from placement import Job
from runs import Run

import overspill as osp

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

ROWS = parity.mask_prompts(models.rows([70, 5, 33]))
EXPERTS = ["gate_up_proj", "down_proj"]


def assert_same_model(overspill, file, model, scratch, rows=ROWS, **flags):
    with torch.no_grad():
        loss = parity.mean_loss(model, rows)[0].item()
    ours = parity.evaluate(overspill, file, rows, scratch, **flags)
    assert ours["loss"] == pytest.approx(loss, rel=1e-5)
    parity.assert_greedy(model, parity.generate(overspill, file, rows, scratch, 3, **flags), 3)


def written(name, scratch, **how):
    model = models.load(gguf_models.folder(name))
    return model, gguf_models.write(model, scratch / "model.gguf", **how)


@pytest.mark.parametrize("name", gguf_models.MODELS)
def test_a_file_computes_what_its_original_does(overspill, tmp_path, name):
    folder, file = gguf_models.pair(name)
    rows = ROWS[1:] if name == "phi3-longrope" else ROWS  # none of those turns long on the way
    assert_same_model(overspill, file, models.load(folder), tmp_path, rows)


def test_long_rows_turn_by_the_long_factors(overspill, tmp_path):
    folder, file = gguf_models.pair("phi3-longrope")
    assert_same_model(overspill, file, models.load(folder), tmp_path, ROWS[:1])


# ---- Other forms of the same tensors


def fused(whole, *parts, axis=0):
    def edit(tensors):
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            pieces = [tensors.pop(name.replace(parts[0], part))[0] for part in parts]
            tensors[name.replace(parts[0], whole)] = np.concatenate(pieces, axis), Type.F32

    return edit


def fuse_qwen4(tensors):
    fused("attn_qkv_gate", "attn_qkv", "attn_gate")(tensors)
    fused("ssm_beta_alpha", "ssm_beta", "ssm_alpha")(tensors)
    for part in ("hc_attn", "hc_ffn"):
        fused(f"{part}_down_inject", f"{part}_down", f"{part}_inject")(tensors)


def part_experts(tensors):
    for name in [name for name in tensors if "_exps." in name]:
        for expert, values in enumerate(tensors.pop(name)[0]):
            tensors[name.replace("_exps", f".{expert}")] = values, Type.F32


def join_latents(tensors):
    for name in [name for name in tensors if "attn_k_b" in name]:
        keys, values = (tensors.pop(name.replace("k_b", part))[0] for part in ("k_b", "v_b"))
        both = np.concatenate([keys.swapaxes(1, 2), values], 1)
        tensors[name.replace("k_b", "kv_b")] = both.reshape(-1, both.shape[2]), Type.F32


def add_draft_layer(tensors):
    tensors["blk.2.nextn.enorm.weight"] = tensors["blk.2.attn_norm.weight"] = tensors[
        "output_norm.weight"
    ]


def drop_leading_ones(tensors):
    tensors |= {n: (data[0], kind) for n, (data, kind) in tensors.items() if "inp_shexp" in n}


EARLY_LATENTS = {
    "ARCH.attention.head_count_kv": 6,
    "ARCH.attention.key_length": 17,
    "ARCH.attention.value_length": 14,
    "ARCH.attention.key_length_mla": None,
    "ARCH.attention.value_length_mla": None,
    "ARCH.expert_gating_func": None,
}
DRAFT_LAYER = {"ARCH.block_count": 3, "ARCH.nextn_predict_layers": 1}
BY_PERIOD = {"ARCH.attention.recurrent_layers": None}
NO_EFFECT = {"ARCH.attention.clamp_kqv": 0.0, "ARCH.attention.causal": True, "ARCH.expert_count": 0}


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("llama-biased", {"edit": fused("attn_qkv", "attn_q", "attn_k", "attn_v")}),
        ("qwen3_moe", {"edit": fused("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)}),
        (
            "qwen4_moe_text",
            {"edit": fuse_qwen4, "keys": {"ARCH.attention.compress_ratios": [0] * 3}},
        ),
        ("mixtral", {"edit": part_experts}),
        ("deepseek_v3", {"edit": join_latents, "keys": EARLY_LATENTS}),
        ("glm4_moe", {"edit": add_draft_layer, "keys": DRAFT_LAYER}),
        ("qwen3_5_moe_text", {"edit": drop_leading_ones, "keys": BY_PERIOD}),
        ("gemma3_text", {"keys": {"ARCH.attention.sliding_window_pattern": 2}}),
        ("gpt_oss", {"keys": {"ARCH.rope.scaling.yarn_truncate": None}}),
        ("mistral", {"architecture": "mistral3", "keys": NO_EFFECT}),
    ],
)
def test_other_layouts_give_the_same(overspill, tmp_path, name, how):
    model, file = written(name, tmp_path, **how)
    assert_same_model(overspill, file, model, tmp_path)


def test_a_split_set_is_one_model(overspill, tmp_path):
    model, _ = written("granitemoe", tmp_path, split_max_tensors=4)
    assert_same_model(overspill, min(tmp_path.glob("*.gguf")), model, tmp_path)


def without(name):
    return lambda tensors: tensors.pop(name)


def with_extra(name):
    return lambda tensors: tensors.update({name: tensors["output_norm.weight"]})


@pytest.mark.parametrize(
    ("name", "how", "words"),
    [
        ("llama", {"architecture": "falcon"}, 'general.architecture is "falcon"'),
        ("llama", {"keys": {"general.type": "adapter"}}, "LoRA adapter for llama.cpp"),
        ("llama", {"architecture": "clip"}, "mmproj"),
        ("llama", {"keys": {"ARCH.attention.clamp_kqv": 8.0}}, "llama.attention.clamp_kqv is 8"),
        ("llama", {"keys": {"ARCH.attention.causal": False}}, "llama.attention.causal is false"),
        ("llama", {"keys": {"ARCH.attention.value_length": 4}}, "value_length is 4"),
        ("llama", {"keys": {"ARCH.attention.head_count_kv": [2, 1]}}, "one value for all layers"),
        ("llama", {"keys": {"ARCH.embedding_length": None}}, "embedding_length is not set"),
        ("llama", {"keys": {"ARCH.block_count": 1 << 30}}, "at most 1024 layers"),
        ("llama", {"keys": {"ARCH.block_count": 1}}, "no place for: blk.1."),
        ("llama", {"keys": {"ARCH.feed_forward_length": 78}}, "ffn_gate.weight has 77 rows"),
        ("llama", {"keys": {"ARCH.rope.scaling.type": "dynamic"}}, 'type is "dynamic"'),
        ("llama", {"keys": {"ARCH.rope.dimension_count": 4}}, "partial_rotary_factor"),
        ("llama", {"keys": {"prism.hadamard.version": 1}}, "prism.hadamard.version"),
        ("llama", {"edit": without("blk.1.attn_v.weight")}, "no tensor blk.1.attn_v.weight"),
        ("llama", {"edit": with_extra("blk.0.attn_q.scale")}, "no place for: blk.0.attn_q.scale"),
        ("llama", {"edit": with_extra("rope_freqs.weight")}, "rope_freqs.weight of 5 numbers"),
        ("granite", {"keys": {"ARCH.rope.scaling.finetuned": False}}, "finetuned is false"),
        ("deepseek_v3", {"keys": {"ARCH.expert_gating_func": 1}}, "expert_gating_func is 1"),
        ("qwen4_moe_text", {"keys": {"ARCH.ple.head_offsets": [1 << 40] * 6}}, "rows from"),
        (
            "mistral",
            {"architecture": "mistral3", "keys": {"ARCH.attention.temperature_scale": 0.5}},
            "mistral3.attention.temperature_scale is 0.5",
        ),
    ],
)
def test_what_would_change_the_result_is_refused(overspill, tmp_path, name, how, words):
    data = models.write_rows(tmp_path / "rows.jsonl", ROWS)
    assert words in overspill("eval", written(name, tmp_path, **how)[1], data=data, status=1).stderr


# ---- Types

TYPES = [Type.Q4_K, Type.Q8_0, Type.Q6_K, Type.Q4_0, Type.IQ4_XS, Type.F16, Type.Q2_K, Type.Q4_1]
TYPES += [Type.Q3_K, Type.MXFP4, Type.Q5_0, Type.BF16, Type.Q5_K, Type.Q5_1, Type.IQ4_NL, Type.F32]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
FEW_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
BLOCK_SIZES = {
    "llama": WIDE | {"num_hidden_layers": 3, "tie_word_embeddings": True},
    "qwen3_moe": WIDE | FEW_EXPERTS | {"num_hidden_layers": 2, "mlp_only_layers": []},
    "qwen3_5_text": WIDE | {"linear_value_head_dim": 32},
    "gpt_oss": WIDE | {"intermediate_size": 64, "head_dim": 16},
    "gpt2": {"n_embd": 256, "n_head": 4, "n_layer": 1},
    "gemma4_text": {"hidden_size": 64, "intermediate_size": 32, "hidden_size_per_layer_input": 32},
    "deepseek_v3": {"hidden_size": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32},
    "qwen4_moe_text": {"hidden_size": 64, "ple_embed_dim": 192},
}


def in_turn(types):
    kinds = itertools.cycle(types)
    return lambda _, shape: next(k for k in kinds if shape[-1] % GGML_QUANT_SIZES[k][0] == 0)


def mixed(name, scratch, keys=None, types=TYPES):
    """A file in which each matrix has another type, and the model of its dequantized weights."""
    model = models.build(name, **gguf_models.MODELS[name] | BLOCK_SIZES[name]).eval()
    model.set_attn_implementation("eager")
    model.config._experts_implementation = "eager"
    return model, gguf_models.write(model, scratch / "mixed.gguf", in_turn(types), keys)


@pytest.mark.parametrize("name", BLOCK_SIZES)
def test_mixed_types_are_exact_in_f32(overspill, tmp_path, name):
    model, file = mixed(name, tmp_path)
    assert_same_model(overspill, file, model, tmp_path)
    rounded = parity.evaluate(overspill, file, ROWS, tmp_path, dtype="bf16")["loss"]
    assert rounded == pytest.approx(parity.mean_loss(model, ROWS)[0].item(), rel=0.01)


# For Qwen3.5, transformers has fewer types.
@pytest.mark.parametrize(("name", "types"), [("llama", TYPES), ("qwen3_5_text", TYPES[:4])])
def test_transformers_reads_the_same_model(overspill, tmp_path, name, types):
    words = gguf_files.letters(*map(str, range(models.VOCABULARY - 4)))
    _, file = mixed(name, tmp_path, words, types)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=file.name, dtype=torch.float32, attn_implementation="eager"
    )
    assert_same_model(overspill, file, model, tmp_path)


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_placement_changes_no_bit(overspill, tmp_path, name):
    _, file = mixed(name, tmp_path)
    generation = Job(overspill, tmp_path, "generate", file)
    generation.assert_same_bits([(1, 0)])
    assert generation.bits(batch_size=1) == generation.bits()
    lora = {"lora_rank": 2, "lora_target_parameters": ",".join(EXPERTS), "max_steps": 2}
    Job(overspill, tmp_path, "train", file, **lora).assert_same_bits([(1, 0)])


# ---- LoRA

LINEAR = {"target_modules": "all-linear"}
WITH_EXPERTS = {"target_modules": ["q_proj", "k_proj"], "target_parameters": EXPERTS}
DELTA_NET = [f"in_proj_{part}" for part in ("qkv", "z", "a", "b")] + ["out_proj"]


def adapted(model, path, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=5, lora_alpha=7, init_lora_weights=False, **settings)
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(path)
    return model


def assert_same_training(command, file, model, adapter, scratch):
    loss, gradients = parity.torch_gradients(model, ROWS)
    our_loss, ours = parity.our_gradients(
        command, file, ROWS, scratch / "out", start=adapter, adapter=adapter
    )
    assert our_loss == pytest.approx(loss, rel=1e-5)
    names = {n: n.replace(".default", "").replace(".modules_to_save", "") for n in gradients}
    parity.assert_tensors_agree(ours, {names[name]: each for name, each in gradients.items()})


@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [
        *((name, 1, LINEAR) for name in ("llama", "gpt2", "bloom", "qwen3_5_text", "gemma4_text")),
        *((name, 1, WITH_EXPERTS) for name in ("granitemoe", "gemma4-mixed")),
        ("gpt_oss", 2, WITH_EXPERTS),
        ("deepseek_v3", 2, {"target_modules": ["kv_b_proj", "q_b_proj"]}),
        ("qwen4_moe_text", 1, {"target_modules": [*DELTA_NET, "index_qk_proj"]}),
        ("llama-biased", 1, {"target_modules": ["k_proj"], "modules_to_save": ["q_proj"]}),
        ("gemma3_text", 1, {"modules_to_save": ["input_layernorm", "k_norm"]}),
        ("gpt2", 1, {"modules_to_save": ["c_fc"]}),
    ],
)
def test_we_run_and_train_pefts_adapter(overspill, on, tmp_path, name, ranks, settings):
    (folder, file), adapter = gguf_models.pair(name), tmp_path / "adapter"
    model = adapted(models.load(folder), adapter, **settings)
    command = on(ranks) if ranks > 1 else overspill
    flags = {"adapter": adapter} | ({"tensor_parallel": True} if ranks > 1 else {})
    parity.assert_greedy(model, parity.generate(command, file, ROWS, tmp_path, 3, **flags), 3)
    assert_same_training(command, file, model, adapter, tmp_path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("gpt_oss", WITH_EXPERTS), ("deepseek_v3", {"target_modules": ["kv_b_proj", "q_a_proj"]})],
)
def test_gradients_pass_through_mixed_types(overspill, tmp_path, name, settings):
    model, file = mixed(name, tmp_path)
    model = adapted(model, tmp_path / "adapter", **settings)
    assert_same_training(overspill, file, model, tmp_path / "adapter", tmp_path)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss", "qwen3_5_moe_text", "deepseek_v3"])
def test_our_adapter_loads_on_the_original(overspill, tmp_path, name):
    (folder, file), adapter = gguf_models.pair(name), tmp_path / "adapter"
    flags = {"lora_rank": 3, "lora_alpha": 6, "learning_rate": 0.01, "max_steps": 3}
    flags |= {"lora_target_parameters": ",".join(EXPERTS)} if name == "gpt_oss" else {}
    log = parity.train(overspill, file, ROWS, adapter, **flags)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys|fan_in_fan_out")
        model = peft.PeftModel.from_pretrained(models.load(folder), adapter)
    assert parity.mean_loss(model, ROWS)[0].item() < log[0]["loss"] - 0.01
    assert_same_model(overspill, file, model, tmp_path, adapter=adapter)


@pytest.mark.parametrize("flags", [{}, {"lora_target_modules": "all-linear"}])
def test_what_llama_cpp_cannot_convert_is_no_default_target(overspill, tmp_path, flags):
    _, file = gguf_models.pair("deepseek_v3")
    parity.train(overspill, file, ROWS, tmp_path / "out", lora_rank=2, max_steps=1, **flags)
    modules = {name.split(".")[-3] for name in parity.read_weights(tmp_path / "out")}
    assert {"q_b_proj", "kv_a_proj_with_mqa", "o_proj", "down_proj"} < modules
    assert ("kv_b_proj" in modules) == bool(flags)


def test_the_adapter_of_a_multimodal_original_has_its_names(overspill, tmp_path):
    _, file = written("mistral", tmp_path, architecture="mistral3")
    parity.train(overspill, file, ROWS, tmp_path / "out", lora_rank=2, max_steps=1)
    stem = "base_model.model.model.language_model.layers."
    assert all(name.startswith(stem) for name in parity.read_weights(tmp_path / "out"))


def test_a_tensor_that_the_file_has_in_two_cannot_be_replaced(overspill, tmp_path):
    folder, file = gguf_models.pair("deepseek_v3")
    adapted(models.load(folder), tmp_path, target_modules=["o_proj"], modules_to_save=["kv_b_proj"])
    result = overspill("generate", file, adapter=tmp_path, dry_run=True, status=1)
    assert "kv_b_proj.weight, which a GGUF file holds in another form" in result.stderr


def test_a_run_resumes(overspill, tmp_path):
    flags = {"lora_rank": 2, "max_steps": 4, "save_steps": 2}
    run = Run(overspill, tmp_path, folder=mixed("llama", tmp_path)[1], **flags)
    run()
    expected = run.bits()
    assert "Going on from" in run.again().stderr
    assert run.bits() == expected


HUB = "https://huggingface.co/"
CARD = {"general.base_model.0.repo_url": HUB + "owner/Tiny-1B"}


@pytest.mark.parametrize(
    ("keys", "original"),
    [
        (CARD | {"general.source.repo_url": HUB + "owner/tuned"}, "owner/tuned"),
        (CARD | {"general.name": "Tiny 1B"}, "owner/Tiny-1B"),
        (CARD | {"general.name": "Tiny 1B Instruct"}, None),  # which was trained from that
    ],
)
def test_the_adapter_names_the_original(overspill, tmp_path, keys, original):
    _, file = written("llama", tmp_path, keys=keys)
    parity.train(overspill, file, ROWS, tmp_path / "out", lora_rank=2, max_steps=1)
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == (original or str(file))


@pytest.mark.parametrize(
    "name", ["m@v2", "m@v2:f32", "/m@v2:f32", "m@v2/m-F32-00002-of-00003.gguf"]
)
def test_a_run_finds_its_base_however_that_was_named(overspill, tmp_path, monkeypatch, name):
    name, out = str(tmp_path) + name if name[0] == "/" else name, tmp_path / "out"
    (tmp_path / "m@v2").mkdir()
    model = models.load(gguf_models.folder("llama"))
    gguf_models.write(model, tmp_path / "m@v2/m-F32.gguf", split_max_tensors=8)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    flags = {"lora_rank": 2, "max_steps": 2, "save_steps": 2, "learning_rate": 0.01}
    parity.train(overspill, name, ROWS, out, **flags)
    config = json.loads((out / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (name, None)
    assert "base_model:" not in (out / "README.md").read_text()  # which is for the hub's names

    monkeypatch.chdir(out)
    expected = parity.mean_loss(peft.PeftModel.from_pretrained(model, out), ROWS)[0].item()
    for result in (out, out / "checkpoint-2"):
        loss = parity.evaluate(overspill, result, ROWS, tmp_path)["loss"]
        assert loss == pytest.approx(expected, rel=1e-5)


# ---- Parameters


@pytest.mark.parametrize(
    "name", ["llama-biased", "gpt2", "bloom", "gpt_oss", "deepseek_v3", "qwen4_moe_text"]
)
def test_parameters_are_transformers(open_engine, name):
    folder, file = gguf_models.pair(name)
    engine, original = (open_engine(each, opener=osp.init_inference) for each in (file, folder))
    assert engine.parameter_shapes() == original.parameter_shapes()
    state = models.load(folder).state_dict()
    for each, shape in engine.parameter_shapes().items():
        expected = state[each].numpy().reshape(shape)
        np.testing.assert_allclose(engine.get_parameter(each), expected, rtol=0, atol=1e-6)
        if len(shape) > 1 and shape[0] > 4:
            np.testing.assert_array_equal(engine.get_parameter(each, slice(1, 4)), expected[1:4])
