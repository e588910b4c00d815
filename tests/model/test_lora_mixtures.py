"""LoRA on a mixture's experts, against PEFT's target_parameters."""

import shutil
import warnings

import models
import parity
import peft
import pytest
import torch
from adapters import peft_adapter
from placement import Job

MIB = 1 << 20
ROWS = parity.mask_prompts(models.rows([70, 5, 33]))
BOTH = ["gate_up_proj", "down_proj"]
ON_EXPERTS = {"lora_rank": 3, "lora_target_parameters": ",".join(BOTH)}


def large(dtype="f32"):
    sizes = {"hidden_size": 216, "moe_intermediate_size": 419, "mlp_only_layers": []}
    experts = {"num_hidden_layers": 2, "num_experts": 12, "num_experts_per_tok": 3}
    return models.folder("qwen3_moe", dtype, **sizes | experts)


def save_adapter(folder, path, rank):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=rank, target_parameters=BOTH, init_lora_weights=False)
    peft.get_peft_model(models.load(folder), config).save_pretrained(path)
    return path


def load_adapter(folder, path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        model = peft.PeftModel.from_pretrained(models.load(folder), path)
    loaded = peft.get_peft_model_state_dict(model)
    torch.testing.assert_close(loaded, parity.read_weights(path), rtol=0, atol=0)
    return model


@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [
        ("granitemoe", 1, {"target_parameters": [*BOTH, "router.weight"]}),
        ("mixtral", 1, {"target_modules": ["w1", "w3", "k_proj"], "use_rslora": True}),
        ("olmoe", 1, {"target_parameters": ["1.mlp.experts.down_proj"]}),
        ("gpt_oss", 1, {"target_modules": ["q_proj"], "target_parameters": BOTH}),
        ("gemma4-mixed", 1, {"target_modules": ["proj"], "target_parameters": BOTH}),
        ("glm4_moe", 3, {"target_modules": "all-linear"}),
        ("gpt_oss", 2, {"target_modules": ["q_proj"], "target_parameters": BOTH}),
        ("gemma4-mixed", 1, {"target_modules": ["q_proj"], "target_parameters": BOTH}),
    ],
)
def test_we_train_and_merge_pefts_adapter(overspill, on, tmp_path, name, ranks, settings):
    folder, adapter = models.folder(name), tmp_path / "adapter"
    model = peft_adapter(name, adapter, **settings)
    command = on(ranks) if ranks > 1 else overspill
    flags = {"adapter": adapter, "tensor_parallel": True} if ranks > 1 else {"adapter": adapter}
    parity.assert_greedy(model, parity.generate(command, folder, ROWS, tmp_path, 4, **flags), 4)

    loss, gradients = parity.torch_gradients(model, ROWS)
    our_loss, ours = parity.our_gradients(
        command, folder, ROWS, tmp_path / "out", start=adapter, adapter=adapter
    )
    assert our_loss == pytest.approx(loss, rel=1e-5)
    parity.assert_tensors_agree(ours, {n.replace(".default", ""): g for n, g in gradients.items()})
    assert load_adapter(folder, tmp_path / "out").peft_config["default"].rank_pattern == (
        model.peft_config["default"].rank_pattern
    )

    overspill("merge", folder, adapter=adapter, output_dir=tmp_path / "merged")
    expected = model.merge_and_unload().state_dict()
    torch.testing.assert_close(models.load(tmp_path / "merged").state_dict(), expected)


@pytest.mark.parametrize(
    ("name", "modules", "parameters"),
    [
        *((name, "", "") for name in ("granitemoe", "mixtral", "olmoe", "qwen3_moe", "glm4_moe")),
        ("glm4_moe", "gate_proj,down_proj", ""),
        ("glm4_moe", "", "gate_up_proj,down_proj,gate.weight"),
        ("gpt_oss", "", "gate_up_proj,down_proj"),
        ("gemma4-mixed", "", ""),
        ("mixtral", "none", "gate_up_proj"),
        ("gpt_oss", "", "gate_up_proj,down_proj,router.weight"),
        ("gemma4-mixed", "", "gate_up_proj,down_proj"),
        ("granitemoe", "q_proj", "experts.down_proj"),
    ],
)
def test_peft_loads_just_what_we_trained(overspill, tmp_path, name, modules, parameters):
    folder, adapter = models.folder(name), tmp_path / "adapter"
    named = {"lora_target_modules": modules, "lora_target_parameters": parameters}
    flags = {"lora_rank": 3, "learning_rate": 0.02, "max_steps": 3}
    flags |= {key: value for key, value in named.items() if value}
    log = parity.train(overspill, folder, ROWS, adapter, **flags)
    stored = parity.read_weights(adapter)
    assert any(".experts." in each for each in stored) == bool(parameters)
    assert any("q_proj" in each for each in stored) == (modules in ("", "q_proj"))
    loss = parity.mean_loss(load_adapter(folder, adapter), ROWS)[0].item()
    assert loss < log[0]["loss"] - 0.001
    ours = parity.evaluate(overspill, folder, ROWS, tmp_path, adapter=adapter)
    assert ours["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("generate", {"temperature": 1}),
        ("generate", {"quantize": "int4"}),
        ("train", {"max_steps": 2}),
    ],
)
def test_the_budget_changes_no_bit(overspill, tmp_path, command, flags):
    adapter = save_adapter(large(), tmp_path / "adapter", rank=35)  # more than one tile of rows
    job = Job(overspill, tmp_path, command, large("bf16"), adapter=adapter, **flags)
    job.assert_same_bits([(1, 0), (3, 5 * MIB)])


def test_the_batch_changes_no_bit(overspill, tmp_path):
    flags = {"adapter": save_adapter(large(), tmp_path / "adapter", rank=3), "temperature": 1}
    together, alone = (
        parity.generate(overspill, large("bf16"), ROWS, tmp_path, 5, batch_size=size, **flags)
        for size in (3, 1)
    )
    assert together == alone


def test_a_token_reads_only_its_own_experts_factors(overspill, tmp_path):
    adapter = save_adapter(large(), tmp_path / "adapter", rank=64)

    def read_bytes(**flags):
        job = Job(overspill, tmp_path, "generate", large(), rows=models.rows([1]), **flags)
        job.run(threads=1, memory=job.minimum(threads=1), max_new_tokens=1)
        once = job.report["disk_read_bytes"]
        job.run(threads=1, memory=job.minimum(threads=1), max_new_tokens=5)
        return (job.report["disk_read_bytes"] - once) / 4

    factors = sum(each.nbytes for each in parity.read_weights(adapter).values())
    assert 2 / 12 * factors < read_bytes(adapter=adapter) - read_bytes() < 4 / 12 * factors


def test_factors_larger_than_the_room_to_reorder_them(overspill, tmp_path):
    adapter = save_adapter(large(), tmp_path / "adapter", rank=211)
    flags = {"adapter": adapter, "max_steps": 1, "learning_rate": 1e-30}
    job = Job(overspill, tmp_path, "train", large(), rows=models.rows([4]), **flags)
    job.run(threads=1, memory=job.minimum(threads=1))
    before = parity.read_weights(adapter)
    assert max(each.nbytes for each in before.values()) > 8 * MIB
    torch.testing.assert_close(parity.read_weights(job.output), before, rtol=0, atol=1e-20)


def test_a_stopped_run_over_quantized_experts_goes_on(overspill, tmp_path):
    folder = models.folder("qwen3_moe")
    flags = ON_EXPERTS | {
        "quantize": "int8",
        "max_steps": 3,
        "save_steps": 2,
        "learning_rate": 0.02,
    }
    log = parity.train(overspill, folder, ROWS, tmp_path / "whole", **flags)
    assert log[-1]["loss"] < log[0]["loss"]
    shutil.copytree(tmp_path / "whole/checkpoint-2", tmp_path / "resumed/checkpoint-2")
    parity.train(overspill, folder, ROWS, tmp_path / "resumed", resume=True, **flags)
    whole, resumed = (parity.read_weights(tmp_path / each) for each in ("whole", "resumed"))
    assert parity.distance(whole, resumed) == 0


def test_an_engine_generates_with_the_factors_that_it_trained(open_engine, tmp_path):
    folder = models.folder("olmoe")
    options = {"lora_rank": 3, "lora_target_parameters": BOTH, "learning_rate": 0.05}
    engine = open_engine(folder, dtype="f32", max_steps=2, **options)
    engine.train_batch(ROWS)
    outputs = engine.generate(ROWS, max_new_tokens=4, ignore_eos=True)
    engine.save_pretrained(tmp_path)
    model = load_adapter(folder, tmp_path)
    assert any(".experts." in name for name in parity.read_weights(tmp_path))
    parity.assert_greedy(model, outputs, 4)


@pytest.mark.parametrize(
    ("name", "flags", "status", "words"),
    [
        ("llama", ON_EXPERTS, 2, "no mixture"),
        ("gpt_oss", {"lora_target_parameters": "down_proj_bias"}, 1, "bias cannot be among"),
        ("olmoe", {"lora_target_parameters": "down_proj,up_proj"}, 2, "names up_proj"),
        ("olmoe", ON_EXPERTS | {"lora_dropout": 0.1}, 2, "--lora-dropout"),
        ("olmoe", ON_EXPERTS | {"lora_target_modules": "qproj"}, 2, "make it none"),
        ("olmoe", {"lora_target_modules": "up_proj"}, 2, "--lora-target-parameters"),
        ("olmoe", {"lora_target_modules": "q_proj,gate"}, 1, "mlp.gate.weight is no linear"),
        ("olmoe", {"lora_target_modules": "q_proj,up_proj"}, 0, "does not reach the routed"),
    ],
)
def test_targets_that_would_be_dropped_are_named(overspill, name, flags, status, words):
    flags = {"lora_rank": 3, "dry_run": True} | flags
    assert words in overspill("train", models.folder(name), status=status, **flags).stderr
