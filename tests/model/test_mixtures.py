"""What is particular to mixtures of experts: their files, their cache, and the balancing loss."""

import json

import models
import parity
import pytest
import torch
import transformers
from placement import AMPLE, Job
from safetensors.torch import save_file

MIB = 1 << 20
PROMPTS = models.rows([3, 70, 18])
ROWS = parity.mask_prompts(models.rows([40, 7, 33, 20]))
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.7}


def large(dtype="f32", **changes):
    """Six million parameters in experts, each of several tiles in the smallest budget."""
    sizes = {"hidden_size": 216, "moe_intermediate_size": 419, "mlp_only_layers": []}
    experts = {"num_hidden_layers": 2, "num_experts": 12, "num_experts_per_tok": 3}
    return models.folder("qwen3_moe", dtype, **sizes | experts | changes)


# ---- Files


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3_moe", "deepseek_v3"])
def test_experts_are_read_and_exported_in_the_layout_of_the_files(overspill, tmp_path, name):
    """transformers saves a family as it is published, and holds every family's experts fused."""
    published = models.folder(name, layout="sharded")
    fused = models.copy(models.folder(name), tmp_path / "fused")
    held = models.load(published)
    biases = {n: b for n, b in held.named_buffers() if n.endswith("correction_bias")}
    save_file({n: p.data for n, p in held.named_parameters()} | biases, fused / "model.safetensors")
    assert parity.read_weights(fused).keys() != parity.read_weights(published).keys()

    tuned = []
    for folder in (published, fused):
        output = tmp_path / f"from-{folder.name}"
        parity.train(overspill, folder, ROWS, output, max_steps=1, learning_rate=1e-2)
        shapes = [{n: t.shape for n, t in parity.read_weights(f).items()} for f in (folder, output)]
        assert shapes[0] == shapes[1]
        tuned.append(models.load(output).state_dict())
    assert parity.distance(tuned[0], tuned[1]) == 0 < parity.distance(tuned[0], held.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensor: None, "has no tensor model.layers.0.mlp.experts.7.up_proj.weight"),
        (lambda tensor: tensor.half(), "experts.7.up_proj.weight is stored as F16, not as F32"),
        (lambda tensor: tensor.T.contiguous(), "is [60, 19], but the model needs [19, 60]"),
    ],
)
def test_an_expert_that_does_not_fit_is_named(overspill, tmp_path, change, message):
    def edit(tensors):
        name = "model.layers.0.mlp.experts.7.up_proj.weight"
        changed = change(tensors.pop(name))
        return tensors if changed is None else tensors | {name: changed}

    folder = models.copy(models.folder("qwen3_moe"), tmp_path / "model")
    models.edit_tensors(folder / "model.safetensors", edit)
    rows = models.write_rows(tmp_path / "rows.jsonl", ROWS)
    assert message in overspill("eval", folder, data=rows, status=1).stderr


def test_a_sigmoid_router_is_never_rounded(overspill, on, tmp_path):
    """transformers holds its weight and its bias in f32, also in a bf16 model."""
    source, folder = models.folder("glm4_moe"), tmp_path / "model"
    transformers.AutoModelForCausalLM.from_pretrained(source, dtype="bfloat16").save_pretrained(
        folder
    )
    stored = parity.read_weights(folder)
    exact = {name: tensor for name, tensor in stored.items() if tensor.dtype == torch.float32}
    assert len(exact) == 2
    flags = {"dtype": "bf16", "save_dtype": "bf16", "max_steps": 1, "learning_rate": 0}
    (step,) = parity.train(on(2), folder, ROWS, tmp_path / "out", **flags)
    exported = parity.read_weights(tmp_path / "out")
    assert all(exported[name].dtype == tensor.dtype for name, tensor in stored.items())
    assert parity.distance(exported, stored) == 0

    loss = parity.evaluate(overspill, folder, ROWS, tmp_path, dtype="bf16")["loss"]
    assert step["loss"] == pytest.approx(loss, rel=1e-7)
    name = "model.layers.1.mlp.gate.weight"
    models.edit_tensors(folder / "model.safetensors", lambda t: t | {name: t[name].bfloat16()})
    assert loss != pytest.approx(
        parity.evaluate(overspill, folder, ROWS, tmp_path, dtype="bf16")["loss"], rel=1e-6
    )


# ---- The budget


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("generate", {"temperature": 1}),
        ("generate", {"quantize": "int4"}),
        ("eval", {}),
        ("train", {"max_steps": 2}),
        ("train", {"max_steps": 2, "dtype": "f32", "optim": "adamw_8bit"}),
    ],
)
def test_the_budget_changes_no_bit(overspill, tmp_path, command, flags):
    job = Job(overspill, tmp_path, command, large("bf16", **BALANCED), **flags)
    reports = job.assert_same_bits([(1, 0), (3, 5 * MIB)])
    if command == "generate":
        ample, tight, _ = (report["expert_cache_hit_rate"] for report in reports)
        assert ample > 0.3 and tight < 0.1


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma4-mixed"])
def test_nor_does_reading_experts_on_a_guess(overspill, tmp_path, name):
    sizes = {"num_experts": 96, "moe_intermediate_size": 256}
    flags = {"rows": models.rows([2]), "max_new_tokens": 40, "temperature": 9, "top_k": 0}
    job = Job(overspill, tmp_path, "generate", models.folder(name, **sizes), **flags)
    expected, ample = job.bits(memory=AMPLE), job.report
    half = ample["planned_memory_bytes"] - ample["state"]["experts"]["bytes"] // 2
    assert job.bits(memory=half) == expected
    assert ample["expert_tile_vain_reads"] == 0 < job.report["expert_tile_vain_reads"]


def test_a_draft_token_must_repay_the_experts_that_it_adds(overspill, tmp_path):
    """Here it adds nearly as much as the first token costs, and a lookup is seldom right."""
    rows = [{"input_ids": list(range(3, models.VOCABULARY))}]  # any token has been seen

    def guesses(**experts):
        folder = large(**experts)
        job = Job(overspill, tmp_path, "generate", folder, rows=rows, temperature=9)
        job.run(memory=job.minimum(threads=1), threads=1)
        return job.report["guesses"]

    assert guesses(num_experts_per_tok=2) == 0 < guesses(num_experts_per_tok=12)


def large_transposed():
    """Its experts, and even their biases, take several tiles in the smallest budget."""
    sizes = {"hidden_size": 150, "intermediate_size": 811, "num_local_experts": 37}
    return models.folder("gpt_oss", "bf16", num_hidden_layers=1, **sizes)


@pytest.mark.parametrize(
    ("command", "flags"),
    [("generate", {}), ("generate", {"quantize": "int4"}), ("train", {"max_steps": 2})],
)
def test_nor_does_it_in_transposed_experts_with_biases(overspill, tmp_path, command, flags):
    Job(overspill, tmp_path, command, large_transposed(), **flags).assert_same_bits([(1, 0)])


def test_a_token_reads_only_its_own_experts(overspill, tmp_path):
    job = Job(overspill, tmp_path, "generate", large(), rows=models.rows([1]), max_new_tokens=1)
    job.run()
    weights = parity.read_weights(large())
    in_experts = sum(t.nbytes for name, t in weights.items() if ".experts." in name)
    others = sum(t.nbytes for t in weights.values()) - in_experts
    assert 3 / 12 * in_experts < job.report["disk_read_bytes"] < 3.3 / 12 * in_experts + others


@pytest.mark.parametrize("command", ["generate", "train"])
def test_the_smallest_budget_hardly_grows_with_the_experts(overspill, tmp_path, command):
    def least(experts):
        config = transformers.Qwen3MoeConfig(num_hidden_layers=4, num_experts=experts)
        config.save_pretrained(tmp_path / "model")
        return Job(overspill, tmp_path, command, tmp_path / "model").minimum(threads=1)

    added_bytes = 144 * 4 * 3 * 2048 * 768 * 4  # which only lengthen the table of tiles
    assert least(160) - least(16) < added_bytes / 1800


# ---- Training


def test_a_step_stays_one_chunk_so_that_it_hides_the_update(overspill, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 24}
    experts = {"num_local_experts": 32, "num_experts_per_tok": 8, "vocab_size": 49155}
    transformers.GraniteMoeConfig(**sizes | experts).save_pretrained(tmp_path / "model")
    step = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}
    job = Job(overspill, tmp_path, "train", tmp_path / "model", models.rows([512] * 18), **step)
    job.run(dry_run=True, memory="1GiB", threads=2)
    assert job.report["chunk_tokens"] == 6 * 512


def test_an_expert_without_tokens_still_decays(overspill, tmp_path):
    folder, row = models.folder("qwen3_moe"), models.rows([3])
    flags = {"max_steps": 1, "learning_rate": 0.1, "weight_decay": 0.5}
    parity.train(overspill, folder, row, tmp_path / "out", **flags)
    before, after = parity.read_weights(folder), parity.read_weights(tmp_path / "out")
    names = [f"model.layers.0.mlp.experts.{i}.down_proj.weight" for i in range(40)]
    only_decayed = [torch.allclose(after[name], 0.95 * before[name]) for name in names]
    assert 30 <= sum(only_decayed) <= 35  # two tokens have a target, and five experts each


def balanced_gradients(folder):
    """Of the rows as one padded batch, by transformers' own loss."""
    model, longest = models.load(folder), max(len(row["input_ids"]) for row in ROWS)

    def padded(values, filler):
        return torch.tensor([row + [filler] * (longest - len(row)) for row in values])

    loss = model(
        padded([row["input_ids"] for row in ROWS], 0),
        attention_mask=padded([[1] * len(row["input_ids"]) for row in ROWS], 0),
        labels=padded([row.get("labels", row["input_ids"]) for row in ROWS], -100),
    ).loss
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("olmoe", 1, {}),
        ("mixtral", 1, {"gradient_checkpointing": True}),
        ("gpt_oss", 1, {"gradient_checkpointing": True}),
        ("qwen3_moe", 3, {"per_device_train_batch_size": 2}),
    ],
)
def test_the_balancing_loss_is_that_of_transformers(overspill, on, tmp_path, name, ranks, flags):
    folder = models.folder(name, **BALANCED)
    loss, gradients = balanced_gradients(folder)
    command = on(ranks) if ranks > 1 else overspill
    our_loss, ours = parity.our_gradients(command, folder, ROWS, tmp_path / "out", **flags)
    assert our_loss == pytest.approx(loss, rel=1e-5)
    assert loss > parity.evaluate(overspill, folder, ROWS, tmp_path)["loss"] + 1
    parity.assert_tensors_agree(ours, gradients)


def test_a_stopped_run_goes_on_to_the_same_weights(overspill, tmp_path):
    folder, output = models.folder("glm4_moe"), tmp_path / "out"
    flags = {"max_steps": 3, "save_steps": 2, "learning_rate": 1e-2, "dtype": "bf16"}
    parity.train(overspill, folder, ROWS, output, **flags)
    whole = parity.read_weights(output)
    parity.drop_export(output)
    parity.train(overspill, folder, ROWS, output, resume=True, **flags)
    assert parity.distance(parity.read_weights(output), whole) == 0
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"  # a buffer, which nothing trains
    assert torch.equal(whole[bias], parity.read_weights(folder)[bias])


def test_ranks_that_divide_the_experts_give_the_tokens_of_one_process(overspill, on, tmp_path):
    flags = {"quantize": "int8", "temperature": 1}
    alone = parity.generate(overspill, large(), PROMPTS, tmp_path, 4, **flags)
    assert (
        parity.generate(on(3), large(), PROMPTS, tmp_path, 4, tensor_parallel=True, **flags)
        == alone
    )


def test_ranks_divide_transposed_experts_and_their_biases(on, tmp_path):
    ours = parity.generate(on(3), large_transposed(), PROMPTS, tmp_path, 4, tensor_parallel=True)
    parity.assert_greedy(models.load(large_transposed()), ours, 4)


def test_the_plan_counts_the_experts_that_a_token_uses(overspill, tmp_path):
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, dtype="bfloat16")
    config.save_pretrained(tmp_path / "model")
    report = tmp_path / "report.json"
    rows = models.write_rows(tmp_path / "rows.jsonl", models.rows([1]))
    overspill(
        "generate", tmp_path / "model", "--input", rows, memory="3GiB", dry_run=True, report=report
    )
    a_token = 48 * 8 * 3 * 2048 * 768 * 2
    planned = json.loads(report.read_text())["planned_read_bytes_per_pass"]
    assert 0.9 * a_token < planned < 1.1 * a_token
