"""Greedy tokens, log-probabilities and losses against transformers."""

import json

import models
import parity
import pytest
import torch
import transformers
from safetensors.torch import save_file

# They end on both sides of the models' windows and of our blocks of 64 positions.
PROMPTS = models.rows([1, 5, 16, 60, 64, 125, 230])
NEW_TOKENS = 12


def assert_same_model(overspill, folder, scratch, reference=None, prompts=PROMPTS):
    reference = reference or models.load(folder)
    outputs = parity.generate(overspill, folder, prompts, scratch, NEW_TOKENS)
    assert [row["input_ids"] for row in outputs] == [row["input_ids"] for row in prompts]
    parity.assert_greedy(reference, outputs, NEW_TOKENS)


@pytest.mark.quick
@pytest.mark.parametrize("name", models.SMALL)
def test_greedy_tokens_and_logprobs(overspill, tmp_path, name):
    assert_same_model(overspill, models.folder(name), tmp_path)


@pytest.mark.parametrize("name", models.SMALL)
def test_loss(overspill, tmp_path, name):
    rows = parity.mask_prompts(models.rows([256, 2, 47, 48, 49, 130]))
    loss, targets = parity.mean_loss(models.load(models.folder(name)), rows)
    ours = parity.evaluate(overspill, models.folder(name), rows, tmp_path)
    assert ours["tokens"] == targets
    assert ours["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert ours["perplexity"] == pytest.approx(loss.exp().item(), rel=parity.ROUNDING)


@pytest.mark.parametrize("name", ["llama-llama3", "llama-yarn", "phi3-longrope", "bloom"])
def test_long_positions(overspill, tmp_path, name):
    folder = models.folder(name, max_position_embeddings=4096)
    reference = models.load(folder)
    if name != "bloom":
        reference.set_attn_implementation("sdpa")  # much quicker at this length
    assert_same_model(overspill, folder, tmp_path, reference, models.rows([2100]))


def test_longrope_changes_frequencies_when_a_row_outgrows_the_original_context(overspill, tmp_path):
    folder = models.folder("phi3-longrope")
    (row,) = parity.generate(overspill, folder, models.rows([44]), tmp_path, 10)
    ids = row["input_ids"] + row["token_ids"]
    steps = [
        {"input_ids": ids[: 44 + i], "token_ids": [ids[44 + i]], "logprobs": [logprob]}
        for i, logprob in enumerate(row["logprobs"])
    ]
    parity.assert_greedy(models.load(folder), steps, 1)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"hidden_act": "gelu", "rms_norm_eps": 0.01, "num_key_value_heads": 1}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
        ("gpt2", {"tie_word_embeddings": False, "n_inner": 61, "layer_norm_epsilon": 0.01}),
        ("opt", {"enable_bias": False, "_remove_final_layer_norm": True}),
        ("qwen3", {"attention_bias": True}),
        ("mistral", {"sliding_window": 2}),
    ],
)
def test_options_of_a_family(overspill, tmp_path, name, changes):
    assert_same_model(overspill, models.folder(name, **changes), tmp_path)


@pytest.mark.parametrize("name", ["llama-linear", "llama-llama3", "llama-yarn", "phi3-longrope"])
def test_rotary_spelling_of_transformers_4(overspill, tmp_path, name):
    source = models.folder(name)
    scaling = json.loads((source / "config.json").read_text())["rope_parameters"]
    scaling["type"] = scaling.pop("rope_type")
    outer = {
        key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling
    }
    old = models.copy(
        source, tmp_path / "old", ["rope_parameters", "dtype"], rope_scaling=scaling, **outer
    )
    assert_same_model(overspill, old, tmp_path, models.load(source))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("dtype", "layout"), [("bf16", "sharded"), ("f16", "single"), ("f16", "bin"), ("f32", "bin")]
)
def test_stored_types_and_layouts(overspill, tmp_path, name, dtype, layout):
    assert_same_model(overspill, models.folder(name, dtype, layout), tmp_path)


def with_duplicated_head(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}


def with_only_the_head(tensors):
    return {name.replace("model.embed_tokens", "lm_head"): t for name, t in tensors.items()}


def with_buffers(tensors):
    mask = torch.ones(1, 1, 8, 8, dtype=torch.bool)
    buffers = {"attn.bias": mask, "attn.masked_bias": torch.tensor(-1e4)}
    return tensors | {f"transformer.h.0.{name}": tensor for name, tensor in buffers.items()}


def without_prefix(tensors):
    return {name.partition(".")[2]: tensor for name, tensor in tensors.items()}


def with_wrapper(tensors):
    return {f"module.{name}": tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3", with_duplicated_head),
        ("qwen3", with_only_the_head),
        ("gpt2", with_buffers),
        ("gpt2", without_prefix),
        ("opt", without_prefix),
        ("bloom", without_prefix),
        ("llama", with_wrapper),
    ],
)
def test_names_as_other_programs_save_them(overspill, tmp_path, name, change):
    folder = models.copy(models.folder(name), tmp_path / "changed")
    save_file(change(parity.read_weights(folder)), folder / "model.safetensors")
    assert_same_model(overspill, folder, tmp_path, models.load(models.folder(name)))


def test_absent_untied_head_is_not_invented(overspill, tmp_path):
    folder = models.copy(models.folder("qwen3"), tmp_path / "m", tie_word_embeddings=False)
    data = models.write_rows(tmp_path / "rows.jsonl", PROMPTS[1:])
    assert "lm_head.weight" in overspill("eval", folder, data=data, status=1).stderr


@pytest.mark.parametrize(
    ("name", "absent"),
    [
        ("llama", "model.norm.weight"),
        ("qwen2", "model.layers.1.self_attn.v_proj.bias"),
        ("qwen3", "model.layers.1.self_attn.k_norm.weight"),
        ("gpt2", "transformer.h.1.mlp.c_proj.weight"),
    ],
)
def test_no_other_absent_weight_is_invented(overspill, tmp_path, name, absent):
    folder = models.copy(models.folder(name), tmp_path / "m")
    others = {key: value for key, value in parity.read_weights(folder).items() if key != absent}
    save_file(others, folder / "model.safetensors")
    data = models.write_rows(tmp_path / "rows.jsonl", PROMPTS[1:])
    assert f"has no tensor {absent}" in overspill("eval", folder, data=data, status=1).stderr


def test_text_part_of_a_gemma3_folder(overspill, tmp_path):
    folder = models.multimodal_folder()
    whole = transformers.Gemma3ForConditionalGeneration.from_pretrained(folder)
    assert_same_model(overspill, folder, tmp_path, whole)

    parity.train(overspill, folder, PROMPTS[1:], tmp_path / "tuned", max_steps=1)
    tuned, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "tuned", output_loading_info=True
    )
    assert not any(report.values())
    assert_same_model(overspill, tmp_path / "tuned", tmp_path, tuned)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text", "bloom"])
def test_half_precision_is_as_close_to_f32_as_pytorchs(overspill, tmp_path, name, dtype):
    folder = models.folder(name, dtype)
    outputs = parity.generate(overspill, folder, PROMPTS, tmp_path, NEW_TOKENS, dtype=dtype)

    @torch.no_grad()
    def logprobs(model):
        for row in outputs:
            ids = torch.tensor([row["input_ids"] + row["token_ids"]])
            scores = model(ids).logits[0, -NEW_TOKENS - 1 : -1].float().log_softmax(-1)
            yield scores[range(NEW_TOKENS), row["token_ids"]]

    exact = torch.stack(list(logprobs(models.load(folder))))
    half = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=models.DTYPES[dtype])
    theirs = torch.stack(list(logprobs(half)))
    ours = torch.tensor([row["logprobs"] for row in outputs])
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()
