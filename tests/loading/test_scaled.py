"""Safetensors folders in block FP8 and MXFP4, against transformers on their values."""

import shutil

import models
import numpy as np
import parity
import peft
import pytest
import scaled
import torch
import transformers
from placement import Job

MIB = 1 << 20
ROWS = parity.mask_prompts(models.rows([40, 5, 19]))
BOTH = ["gate_up_proj", "down_proj"]
BLOCKS = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 8}
RAGGED = {"hidden_size": 300, "moe_intermediate_size": 200, "num_experts": 8}


def ragged(dtype="f32"):
    """No size is a multiple of the block, and the tables are quantized too."""
    source = models.folder("qwen3_moe", dtype, **RAGGED, num_hidden_layers=2, mlp_only_layers=[])
    return scaled.fp8(source, unconverted="bias")


TWINS = {
    "ragged": ragged,
    "mxfp4": scaled.mxfp4,
    "fused": lambda: scaled.fp8(models.folder("granitemoe", intermediate_size=200)),
    "latent": lambda: scaled.fp8(models.folder("deepseek_v3"), (16, 128)),
}


def dequantized(folder):
    method = scaled.config_of(folder)["quantization_config"]["quant_method"]
    config = transformers.Mxfp4Config if method == "mxfp4" else transformers.FineGrainedFP8Config
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        quantization_config=config(dequantize=True),
        attn_implementation="eager",
        experts_implementation="eager",
    )


def with_adapter(plain, path):
    torch.manual_seed(0)
    targets = {"target_modules": ["o_proj", "kv_b_proj"], "target_parameters": BOTH}
    config = peft.LoraConfig(r=3, init_lora_weights=False, **targets)
    model = peft.get_peft_model(models.load(plain), config).eval()
    model.save_pretrained(path)
    return model


# ---- Inference


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu, None])
def test_we_compute_what_transformers_dequantizes(overspill, tmp_path, scale_type):
    source = models.folder("mixtral", **BLOCKS, num_key_value_heads=4)
    folder, _ = scaled.fp8(source, scale_type=scale_type) if scale_type else scaled.mxfp4()
    model = dequantized(folder)
    parity.assert_greedy(model, parity.generate(overspill, folder, ROWS, tmp_path, 4), 4)
    result = overspill("eval", folder, data=models.write_rows(tmp_path / "rows.jsonl", ROWS))
    assert result.rows[0]["loss"] == pytest.approx(parity.mean_loss(model, ROWS)[0].item(), 1e-5)
    assert "does not use" not in result.stderr


@pytest.mark.parametrize("name", models.ALL_FAMILIES)
def test_every_family_in_fp8(overspill, tmp_path, name):
    folder, plain = scaled.fp8(models.folder(name), (16, 128))
    outputs = parity.generate(overspill, folder, ROWS[1:], tmp_path, 3)
    parity.assert_greedy(models.load(plain), outputs, 3)


def test_a_table_of_n_grams_with_one_scale(overspill, tmp_path):
    source = models.folder("qwen4_moe_text")
    folder, plain = (models.copy(f, tmp_path / f.name) for f in scaled.fp8(source))
    table = "model.layers.0.ple.ple_embedding.ngram_embedding"
    shards = {n: t for n, t in parity.read_weights(source).items() if f"{table}.shard" in n}
    codes = {name: (tensor * 64).to(torch.float8_e4m3fn) for name, tensor in shards.items()}
    scale = {f"{table}.weight_scale": torch.tensor([1 / 64], dtype=torch.bfloat16)}
    models.edit_tensors(folder / scaled.FILE, lambda old: old | codes | scale)
    values = {name: tensor.float() / 64 for name, tensor in codes.items()}
    models.edit_tensors(plain / scaled.FILE, lambda old: old | values)
    assert len(shards) > 1
    outputs = parity.generate(overspill, folder, ROWS, tmp_path, 3)
    parity.assert_greedy(models.load(plain), outputs, 3)


@pytest.mark.parametrize("name", ["ragged", "mxfp4"])
@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("generate", {"temperature": 1}),
        ("train", {"max_steps": 1, "lora_rank": 3, "lora_target_parameters": "down_proj"}),
    ],
)
def test_the_budget_changes_no_bit(overspill, tmp_path, name, command, flags):
    wide = {"hidden_size": 288, "intermediate_size": 544}
    folder, _ = ragged("bf16") if name == "ragged" else scaled.mxfp4("bf16", **wide)
    job = Job(overspill, tmp_path, command, folder, ROWS, **flags)
    ample, least = job.assert_same_bits([(1, 0), (3, MIB)])[:2]
    assert ample["dtype"] == "bf16"
    assert least["disk_read_bytes"] > 1.5 * ample["disk_read_bytes"]
    if command == "generate":
        assert job.bits(batch_size=1) == job.bits(batch_size=3)


def test_the_least_budget_does_not_grow_with_the_scales(overspill, tmp_path):
    """A dry run needs only the config. These are gpt-oss-120b's 3.6 GB of scales."""
    config = transformers.GptOssConfig(quantization_config={"quant_method": "mxfp4"})
    config.save_pretrained(tmp_path / "model")
    job = Job(overspill, tmp_path, "generate", tmp_path / "model", ROWS)
    assert job.minimum(threads=1) < 64 * MIB
    weights = 36 * 128 * 3 * 2880 * 2880
    assert job.report["state"]["experts"]["bytes"] == pytest.approx(weights * 17 / 32, rel=0.1)


@pytest.mark.parametrize("name", ["fused", "mxfp4"])
def test_quantize_converts_what_it_can_make_smaller(overspill, tmp_path, name):
    """That is all of FP8, from its values, and all but gpt-oss's experts."""
    folder, plain = TWINS[name]()
    ours, twins = (
        Job(overspill, tmp_path, "eval", f, ROWS, quantize="int4") for f in (folder, plain)
    )
    result, twin = ours.run(), twins.run()
    assert ("leaves the weights in mxfp4" in result.stderr) == (name == "mxfp4")
    if name == "mxfp4":
        assert 0 < ours.report["quantized_bytes"] < twins.report["quantized_bytes"] / 4
    exact = parity.evaluate(overspill, folder, ROWS, tmp_path)["loss"]
    assert 0 < abs(result.rows[0]["loss"] - exact) < 0.05
    assert name == "mxfp4" or result.rows == twin.rows


def test_a_draft_of_itself_has_to_be_smaller(overspill, paced, tmp_path):
    folder, _ = ragged()
    expected = parity.generate(overspill, folder, ROWS, tmp_path, 6)
    assert parity.generate(paced, folder, ROWS, tmp_path, 6, draft="self") == expected
    result = overspill("generate", scaled.mxfp4()[0], draft="self", dry_run=True, status=2)
    assert "stored in mxfp4" in result.stderr


# ---- Training


@pytest.mark.parametrize(
    ("name", "ranks"), [*((name, 1) for name in TWINS), ("ragged", 3), ("mxfp4", 2)]
)
def test_lora_and_its_merge(overspill, on, tmp_path, name, ranks):
    (folder, plain), adapter = TWINS[name](), tmp_path / "adapter"
    model, command = with_adapter(plain, adapter), on(ranks) if ranks > 1 else overspill
    flags = {"adapter": adapter} | ({"zero_stage": 3} if ranks > 1 else {})
    parity.assert_greedy(model, parity.generate(command, folder, ROWS, tmp_path, 3, **flags), 3)

    loss, gradients = parity.torch_gradients(model, ROWS)
    our_loss, ours = parity.our_gradients(
        command, folder, ROWS, tmp_path / "out", start=adapter, **flags
    )
    assert our_loss == pytest.approx(loss, rel=1e-5)
    parity.assert_tensors_agree(ours, {n.replace(".default", ""): g for n, g in gradients.items()})

    overspill("merge", folder, adapter=adapter, output_dir=tmp_path / "merged")
    assert "quantization_config" not in scaled.config_of(tmp_path / "merged")
    assert parity.read_weights(tmp_path / "merged").keys() == parity.read_weights(plain).keys()
    expected = model.merge_and_unload().state_dict()
    torch.testing.assert_close(models.load(tmp_path / "merged").state_dict(), expected)


@pytest.mark.parametrize(("name", "ranks"), [("ragged", 1), ("mxfp4", 1), ("mxfp4", 2)])
def test_full_training_is_that_of_the_values(overspill, on, tmp_path, name, ranks):
    """The twin's own training is checked against PyTorch elsewhere."""
    (folder, plain), command = TWINS[name](), on(ranks) if ranks > 1 else overspill
    flags = {"max_steps": 2, "save_steps": 1, "learning_rate": 1e-3}
    flags |= {"per_device_train_batch_size": 1, "zero_stage": 3}
    parity.train(command, folder, ROWS, tmp_path / "whole", **flags)
    parity.train(command, plain, ROWS, tmp_path / "twin", **flags)
    shutil.copytree(tmp_path / "whole/checkpoint-1", tmp_path / "resumed/checkpoint-1")
    parity.train(command, folder, ROWS, tmp_path / "resumed", resume=True, **flags)
    for each in ("whole", "resumed"):
        assert scaled.config_of(tmp_path / each) == scaled.config_of(tmp_path / "twin")
        torch.testing.assert_close(
            *(parity.read_weights(tmp_path / f) for f in (each, "twin")), rtol=0, atol=0
        )


@pytest.mark.memory
@pytest.mark.parametrize("command", ["train", "merge"])
def test_dequantizing_keeps_the_budget(overspill, tmp_path, command):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1}
    folder, _ = scaled.mxfp4("bf16", **sizes)
    job = Job(overspill, tmp_path, "train", folder, ROWS[1:2], max_steps=1)
    if command == "merge":
        job.run(lora_rank=2, lora_target_parameters="gate_up_proj")
        job.arguments, job.flags = ("merge", folder), {"adapter": job.output}
    least = job.minimum(threads=1)
    assert job.run(threads=1, memory=least).peak_bytes <= least


def test_an_export_dequantizes_the_layer_that_drafts(overspill, tmp_path):
    source = models.copy(models.folder("glm4_moe"), tmp_path / "model")
    draft = f"model.layers.{scaled.config_of(source)['num_hidden_layers']}.eh_proj.weight"
    models.edit_tensors(source / scaled.FILE, lambda old: old | {draft: torch.randn(200, 300)})
    folder, plain = scaled.fp8(source)
    parity.train(overspill, folder, ROWS, tmp_path / "out", max_steps=1, save_dtype="bf16")
    ours, values = parity.read_weights(tmp_path / "out"), parity.read_weights(plain)
    assert ours.keys() == values.keys()
    assert torch.equal(ours[draft], values[draft].bfloat16())


@pytest.mark.parametrize("name", ["fused", "mxfp4"])
def test_parameters_are_read_and_set_as_values(open_engine, name):
    folder, plain = TWINS[name]()
    engine, model = open_engine(folder, dtype="f32"), models.load(plain)
    name, value = next((n, p.data) for n, p in model.named_parameters() if n.endswith("up_proj"))
    rows = value.flatten(0, 1)
    assert np.array_equal(engine.get_parameter(name, slice(91, 430)), rows[91:430])
    rows[5:9] = 0.5
    engine.set_parameter(name, rows[5:9], slice(5, 9))
    assert np.array_equal(engine.get_parameter(name).reshape(value.shape), value)
    parity.assert_greedy(model, engine.generate(ROWS, max_new_tokens=3, ignore_eos=True), 3)


# ---- Refusals

WEIGHT = "model.layers.0.mlp.experts.1.up_proj.weight"
FIRST = "model.layers.0.self_attn.q_proj.weight"
SCALES = "model.layers.0.mlp.experts.down_proj_scales"


@pytest.mark.parametrize(
    ("name", "tensor", "change", "words"),
    [
        ("ragged", f"{WEIGHT}_scale_inv", None, "has no tensor"),
        ("ragged", f"{WEIGHT}_scale_inv", lambda t: t[:1], "the shape of"),
        ("ragged", f"{FIRST}_scale_inv", lambda t: torch.ones(7, 3), "does not fit"),
        ("ragged", f"{FIRST}_scale_inv", lambda t: torch.ones(3, 5), "60 wide"),
        ("ragged", FIRST, lambda t: t.bfloat16(), "stored as BF16, not as F8_E4M3"),
        ("mxfp4", SCALES, None, "has no tensor"),
        ("mxfp4", SCALES, lambda t: t[:, :-1], "the shape of"),
    ],
)
def test_scales_that_do_not_fit_are_named(overspill, tmp_path, name, tensor, change, words):
    folder = models.copy(TWINS[name]()[0], tmp_path / "model")

    def edit(tensors):
        old = tensors.pop(tensor)
        return tensors | ({tensor: change(old)} if change else {})

    models.edit_tensors(folder / scaled.FILE, edit)
    said = overspill("generate", folder, dry_run=True, status=1).stderr
    assert words in said
    assert tensor in said
