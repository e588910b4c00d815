"""What is particular to latent attention: generation caches the latent, and absorbs the rest."""

import json

import models
import parity
import peft
import pytest
import torch
import transformers
from placement import Job

PROMPTS = models.rows([3, 70, 18])
NEW_TOKENS = 5


def large(plain=111, values=86):
    """In the smallest budget, tiles end within heads. It has no router for rounding to sway."""
    sizes = {"kv_lora_rank": 530, "qk_nope_head_dim": plain, "v_head_dim": values}
    return models.folder("deepseek_v3", "bf16", num_hidden_layers=1, **sizes)


def adapted(folder, path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=67, init_lora_weights=False, target_modules=["kv_b_proj"])
    model = peft.get_peft_model(models.load(folder), config).eval()
    model.save_pretrained(path)
    return model


def test_tiles_that_cut_heads_change_no_bit(overspill, tmp_path):
    adapted(large(), tmp_path / "adapter")
    job = Job(overspill, tmp_path, "generate", large(), adapter=tmp_path / "adapter")
    job.assert_same_bits([(3, 0)])
    Job(overspill, tmp_path, "train", large(), PROMPTS, max_steps=1).assert_same_bits([(1, 0)])


def test_ranks_divide_the_absorbed_weight_and_its_factors(on, tmp_path):
    model = adapted(large(), tmp_path / "adapter")
    flags = {"adapter": tmp_path / "adapter", "tensor_parallel": True}
    outputs = parity.generate(on(3), large(), PROMPTS, tmp_path, NEW_TOKENS, **flags)
    parity.assert_greedy(model, outputs, NEW_TOKENS)


def test_a_quantized_weight_is_absorbed_as_it_would_be_expanded(overspill, on, tmp_path):
    """int4 moves these losses by ten times what is allowed here."""
    folder, flags = large(112, 80), {"quantize": "int4"}
    Job(overspill, tmp_path, "generate", folder, **flags).assert_same_bits([(1, 0)])
    for command, more in [(overspill, {}), (on(2), {"tensor_parallel": True})]:
        (row,) = parity.generate(command, folder, PROMPTS[1:2], tmp_path, 20, **flags | more)
        ids = row["input_ids"] + row["token_ids"]
        rows = [{"input_ids": ids, "labels": [-100] * 70 + row["token_ids"]}]
        absorbed = -sum(row["logprobs"]) / 20
        expanded = parity.evaluate(overspill, folder, rows, tmp_path, **flags)["loss"]
        exact = parity.mean_loss(models.load(folder), rows)[0].item()
        assert abs(absorbed - expanded) < abs(exact - expanded) / 10


def test_guesses_and_shared_prefixes_change_no_bit(paced, tmp_path):
    start = models.rows([140])[0]["input_ids"]
    prompts = [{"input_ids": start + row["input_ids"]} for row in models.rows([3, 20], seed=1)]
    report = tmp_path / "report.json"

    def generate(rows, **flags):
        folder = models.folder("deepseek_v3")
        return parity.generate(paced, folder, rows, tmp_path, 12, dtype="bf16", **flags)

    alone = [generate([prompt], draft="none")[0] for prompt in prompts]
    assert generate(prompts, draft="none", batch_size=1, report=report) == alone
    assert json.loads(report.read_text())["run_tokens"] < 2 * len(start)
    assert generate(prompts, draft="self", report=report) == alone
    assert json.loads(report.read_text())["right_guesses"] > 0


def test_the_cache_holds_the_latent_and_the_shared_key(overspill, tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "vocab_size": models.VOCABULARY}
    transformers.DeepseekV3Config(dtype="bfloat16", **sizes).save_pretrained(tmp_path / "model")
    job = Job(overspill, tmp_path, "generate", tmp_path / "model", rows=models.rows([4090]))
    job.run(dry_run=True, memory="4GiB")
    assert job.report["state"]["KV cache"]["bytes"] == 2 * 4096 * (512 + 64) * 2


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("deepseek_v3", {"rope_interleave": None, "norm_topk_prob": None, "q_lora_rank": None}),
        ("glm4_moe_lite", {"rope_interleave": True, "mlp_layer_types": ["sparse", "dense"]}),
    ],
)
def test_options_of_a_family(overspill, tmp_path, name, changes):
    folder = models.folder(name, **changes)
    outputs = parity.generate(overspill, folder, PROMPTS, tmp_path, NEW_TOKENS)
    parity.assert_greedy(models.load(folder), outputs, NEW_TOKENS)


def test_dropout_has_its_gradient(overspill, tmp_path):
    source = models.folder("deepseek_v3", num_hidden_layers=1)
    folder = models.copy(source, tmp_path / "model", attention_dropout=0.3)
    dropped = parity.first_loss(overspill, folder, PROMPTS, tmp_path / "first")
    assert dropped != pytest.approx(parity.mean_loss(models.load(source), PROMPTS)[0].item())
    parity.assert_gradient_is_slope(
        overspill, folder, PROMPTS, tmp_path, folder / "model.safetensors"
    )


def test_a_draft_layer_is_left_unused_and_exported(overspill, tmp_path):
    folder = models.copy(models.folder("glm4_moe_lite"), tmp_path / "model")
    draft = {"model.layers.2.eh_proj.weight": torch.randn(60, 120)}
    models.edit_tensors(folder / "model.safetensors", lambda tensors: tensors | draft)
    parity.train(overspill, folder, PROMPTS, tmp_path / "out", max_steps=1)
    exported = parity.read_weights(tmp_path / "out")
    assert exported.keys() == parity.read_weights(folder).keys()
    assert parity.distance(exported, draft) == 0
