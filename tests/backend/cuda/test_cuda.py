"""The CUDA back end against the CPU's, through the test double in support/cuda_double/."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import models
import parity
import pytest
import scaled
from adapters import peft_adapter
from command import ROOT

MIB = 1 << 20
PROMPTS = models.rows([3, 70, 18])
ROWS = parity.mask_prompts(models.rows([70, 7, 33, 20]))
SHORT_ROWS = parity.mask_prompts(models.rows([20, 7, 19, 12]))
# The epsilon keeps rounding noise in a gradient near zero from becoming a whole step.
RECIPE = {
    "max_steps": 3,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-3,
    "weight_decay": 0.1,
}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8}}
OPS, UPLOADS, DOWNLOADS = 1, 2, 3  # the streams, in the order in which they are made


def medium(dtype="f32", **changes):
    """Two million parameters, in tensors of several tiles."""
    sizes = {"vocab_size": 900, "intermediate_size": 500, "num_hidden_layers": 2}
    return models.folder("large", dtype, **sizes | changes)


def zero(**settings):
    return json.dumps({"zero_optimization": settings})


class Card:
    """Runs the command on the double, and keeps its report and the double's own counts."""

    def __init__(self, overspill, module, scratch):
        self.overspill, self.module, self.scratch = overspill, module, scratch
        self.outputs = 0

    def __call__(self, *arguments, double=None, env=None, **flags):
        report, counts = self.scratch / "report.json", self.scratch / "counts.json"
        settings = {"counts": counts, "seed": 1} | (double or {})
        env = {"CUDA_DOUBLE_" + name.upper(): value for name, value in settings.items()} | (
            env or {}
        )
        env["OVERSPILL_CUDA_MODULE"] = self.module
        result = self.overspill(*arguments, device="cuda", report=report, env=env, **flags)
        if result.returncode:
            return result
        self.report, self.counts = json.loads(report.read_text()), json.loads(counts.read_text())
        for held in ("device_bytes", "pinned_bytes", "handles"):
            assert self.counts[held] == 0, f"{held} were not given back"
        if not flags.get("dry_run"):
            assert self.counts["peak_allocations"] == (
                1 if flags.get("draft", "none") == "none" else 2
            )
            context = (320 + 3 * settings.get("multiprocessors", 40)) * MIB
            peak = self.counts["peak_device_bytes"] + context
            assert peak <= self.report["peak_gpu_memory_bytes"]
            assert self.report["peak_gpu_memory_bytes"] <= self.report["gpu_memory_budget_bytes"]
        return result

    def generate(self, folder, on=None, **flags):
        return parity.generate(on or self, folder, PROMPTS, self.scratch, 4, **flags)

    def train(self, folder, rows=SHORT_ROWS, on=None, **flags):
        """The log, and what the run added to each tensor."""
        self.outputs += 1
        output = self.scratch / f"out{self.outputs}"
        log = parity.train(on or self, folder, rows, output, **RECIPE | flags)
        before, after = parity.read_weights(folder), parity.read_weights(output)
        return log, {name: after[name] - before.get(name, 0) for name in after}

    def least(self, folder, training, **flags):
        """The report of a dry run, which names the smallest budgets."""
        name = "rows.jsonl" if training else "prompts.jsonl"  # its length counts in the budget
        data = models.write_rows(self.scratch / name, SHORT_ROWS if training else PROMPTS)
        job = (
            ("train", folder, "--data", data) if training else ("generate", folder, "--input", data)
        )
        flags = {"dtype": "f32"} | (RECIPE if training else {"max_new_tokens": 4}) | flags
        self(*job, dry_run=True, **flags)
        return self.report


@pytest.fixture
def card(overspill, build, tmp_path):
    """A sanitized command takes the double of another build."""
    module = Path(
        os.environ.get("OVERSPILL_DOUBLES", build), "tests/backend/cuda/libcuda_double.so"
    ).resolve()
    if not module.exists():
        pytest.skip("the double needs the CUDA toolkit's headers")
    return Card(overspill, module, tmp_path)


def resident(card, kind):
    return card.report["gpu_state"][kind]["resident_bytes"]


def tight(card, folder, training, extra, **flags):
    """Flags for `extra` bytes above the least GPU memory, and the least RAM that goes with it."""
    gpu = card.least(folder, training, **flags)["minimum_gpu_memory_bytes"] + extra
    ram = card.least(folder, training, gpu_memory=gpu, **flags)["minimum_memory_bytes"]
    return {"gpu_memory": gpu, "memory": ram} | flags


def assert_same_text(ours, theirs, tolerance=parity.ROUNDING):
    assert len(ours) == len(theirs) > 0
    for our_row, their_row in zip(ours, theirs, strict=True):
        assert our_row["token_ids"] == their_row["token_ids"]
        assert our_row["logprobs"] == pytest.approx(their_row["logprobs"], abs=tolerance)


def assert_same_training(ours, theirs, tolerance=parity.ROUNDING):
    for key in ("loss", "grad_norm"):
        wanted = [step[key] for step in theirs[0]]
        assert [step[key] for step in ours[0]] == pytest.approx(wanted, rel=tolerance)
    assert parity.distance(ours[1], theirs[1]) <= tolerance * parity.norm(theirs[1].values())


# ---- Parity

# Gemma 2 runs there without its cap.
NO_KERNEL = {"gemma2": "soft-capped attention", "qwen3_5_text": "the gated delta net"}
NO_KERNEL |= dict.fromkeys(["deepseek_v3", "glm4_moe_lite"], "latent attention")
NO_KERNEL |= dict.fromkeys(["qwen4_text", "qwen4_moe_text"], "the gated residual")
ON_A_CARD = [name for name in models.FAMILIES if name == "gemma2" or name not in NO_KERNEL]


@pytest.mark.parametrize("name", [*ON_A_CARD, "opt-350m", "phi3-longrope"])
def test_family(card, overspill, name):
    folder = models.folder(name, **{"attn_logit_softcapping": None} if name == "gemma2" else {})
    parity.assert_greedy(models.load(folder), card.generate(folder), 4)
    assert_same_training(
        card.train(folder, ROWS, max_steps=2), card.train(folder, ROWS, overspill, max_steps=2)
    )


def test_dropout_drops_what_the_cpu_does(card, overspill):
    folder = models.folder("gpt2", **dict.fromkeys(models.GPT2_DROPOUTS, 0.2))
    assert_same_training(card.train(folder), card.train(folder, on=overspill))


@pytest.mark.parametrize(("dtype", "capability"), [("bf16", 86), ("f16", 86), ("bf16", 75)])
def test_16_bits_are_as_near_to_f32_as_on_the_cpu(card, overspill, dtype, capability):
    sizes = {"hidden_size": 96, "intermediate_size": 80, "vocab_size": 216}  # as tensor cores like
    folder = models.folder("llama", dtype, **sizes)
    scale = {"deepspeed": json.dumps(FP16)}
    flags = {"dtype": dtype} | (scale if dtype == "f16" else {})
    _, exact = card.train(folder, on=overspill)
    _, theirs = card.train(folder, on=overspill, **flags)
    _, ours = card.train(folder, double={"capability": capability}, **flags)
    assert ("mma" in card.counts) == (capability > 75)
    assert "unaligned_products" not in card.counts
    assert parity.distance(theirs, exact) < 0.1 * parity.norm(exact.values())
    assert parity.distance(ours, exact) < 1.5 * parity.distance(theirs, exact)


@pytest.mark.parametrize(
    ("name", "capability", "asked", "expected"),
    [
        ("llama", 75, {}, "f16"),
        ("llama", 75, {"dtype": "bf16"}, "bf16"),
        ("llama", 80, {}, "bf16"),
        ("gemma3_text", 75, {}, "bf16"),
    ],
)
def test_turing_computes_in_f16_by_default(card, name, capability, asked, expected):
    folder = models.folder(name, "bf16")
    data = models.write_rows(card.scratch / "rows.jsonl", SHORT_ROWS)
    for job in ("eval", "train"):
        card(job, folder, data=data, dry_run=True, double={"capability": capability}, **asked)
        assert card.report["dtype"] == expected


def test_that_default_scales_the_loss_as_the_flag_does(card):
    folder, logs = models.folder("llama", "bf16"), []
    data = models.write_rows(card.scratch / "rows.jsonl", SHORT_ROWS)
    for asked in ({}, {"fp16": True}):
        output = card.scratch / f"out{len(logs)}"
        card(
            "train",
            folder,
            data=data,
            output_dir=output,
            double={"capability": 75},
            **RECIPE | asked,
        )
        logs.append([(step["loss"], step["grad_norm"]) for step in parity.read_log(output)])
    assert logs[0] == logs[1]


def test_lora(card, overspill):
    flags = {"lora_rank": 4, "lora_dropout": 0.1}
    folder = models.folder("qwen2")
    assert_same_training(card.train(folder, **flags), card.train(folder, on=overspill, **flags))
    adapter = {"adapter": card.scratch / "out1"}
    assert_same_text(card.generate(folder, **adapter), card.generate(folder, overspill, **adapter))


def test_an_adapter_on_experts_with_the_least_of_the_card(overspill, card, tmp_path):
    folder, adapter = models.folder("glm4_moe"), tmp_path / "adapter"
    peft_adapter("glm4_moe", adapter, target_modules="all-linear")
    least = card.least(folder, False, adapter=adapter)["minimum_gpu_memory_bytes"]
    expected = card.generate(folder, overspill, adapter=adapter)
    for flags in ({}, {"gpu_memory": least}):
        assert_same_text(card.generate(folder, adapter=adapter, **flags), expected)
    expected = card.train(folder, on=overspill, adapter=adapter)
    assert_same_training(card.train(folder, adapter=adapter), expected)


# The CPU also rounds activations to integers.
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantized(card, overspill, kind):
    folder, flags = medium(), {"quantize": kind, "lora_rank": 4}
    least = card.least(folder, True, **flags)["minimum_gpu_memory_bytes"]
    ours = card.train(folder, gpu_memory=least, **flags)
    assert_same_training(ours, card.train(folder, on=overspill, **flags), 0.03)
    # One row decodes by the kernel for few rows, and is scored by cuBLAS.
    (row,) = parity.generate(card, folder, PROMPTS[:1], card.scratch, 5, quantize=kind)
    ids = row["input_ids"] + row["token_ids"]
    labels = [-100] * len(row["input_ids"]) + row["token_ids"]
    rows = [{"input_ids": ids, "labels": labels}]
    score = parity.evaluate(card, folder, rows, card.scratch, quantize=kind)
    assert score["loss"] == pytest.approx(-sum(row["logprobs"]) / 5, rel=parity.ROUNDING)


def test_8_bit_moments(card, overspill):
    """Their random rounding hashes each element's bits, so it differs from the CPU's."""
    folder, flags = models.folder("llama"), {"optim": "adamw_8bit"}
    _, exact = card.train(folder, on=overspill)
    _, theirs = card.train(folder, on=overspill, **flags)
    _, ours = card.train(folder, **flags)
    assert 0 < parity.distance(ours, exact) < 1.5 * parity.distance(theirs, exact)


@pytest.mark.parametrize("extra", [0, 4 * MIB])
def test_a_draft_shares_the_budget(card, overspill, paced, extra):
    folder, card.overspill = medium(), paced
    flags = tight(card, folder, False, extra, draft="self")
    assert_same_text(card.generate(folder, **flags), card.generate(folder, overspill))
    assert card.report["right_guesses"] > 0


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_scales_go_with_their_tiles(card, overspill, method):
    """Whether those stay on the card, pass through it, or are chosen by a router."""
    source = models.folder("granitemoe", hidden_size=156, intermediate_size=200)
    folder, plain = scaled.fp8(source, unconverted="bias") if method == "fp8" else scaled.mxfp4()
    for flags in ({}, tight(card, folder, False, 0)):
        parity.assert_greedy(models.load(plain), card.generate(folder, **flags), 4)
    lora = {"lora_rank": 2, "lora_target_parameters": "down_proj", "max_steps": 2}
    ours = card.train(folder, **tight(card, folder, True, 0, **lora))
    assert_same_training(ours, card.train(plain, on=overspill, **lora))


# ---- Budgets


def test_budgets_change_only_the_rounding_of_generation(card, overspill):
    folder = medium()
    expected, held = card.generate(folder, overspill), []
    for seed, extra in enumerate([0, 0, 6 * MIB, 6 * MIB, 64 * MIB]):
        flags = tight(card, folder, False, extra)
        if seed in (0, 3):
            del flags["memory"]
        assert_same_text(card.generate(folder, double={"seed": seed}, **flags), expected)
        held.append(resident(card, "weights"))
    assert held[0] < held[2] < held[4]
    assert card.counts["uploaded_bytes"] < 1.1 * held[4]  # once, and not for each token


def test_budgets_change_only_the_rounding_of_training(card, overspill):
    folder = medium(tie_word_embeddings=False)
    expected, held = card.train(folder, on=overspill), []
    for seed, extra in enumerate([0, 8 * MIB, 28 * MIB, 28 * MIB, 96 * MIB]):
        flags = tight(card, folder, True, extra)
        if seed == 2:
            del flags["memory"]
        assert_same_training(card.train(folder, double={"seed": seed}, **flags), expected)
        held.append((resident(card, "trained weights"), resident(card, "moments")))
    assert held[0][0] < held[1][0] < held[2][0]
    assert 0 == held[1][1] < held[2][1] < held[4][1]  # the update moves over, a share at a time


@pytest.mark.parametrize(("extra", "on_card"), [(MIB, False), (8 * MIB, True)])
def test_a_slow_card_keeps_its_logits(card, overspill, extra, on_card):
    folder, slow = medium(vocab_size=2100, num_hidden_layers=1), {"multiprocessors": 1}
    least = card.least(folder, True, double=slow)["minimum_gpu_memory_bytes"]
    ours = card.train(folder, gpu_memory=least + extra, double=slow)
    assert (resident(card, "logits") > 0) == on_card
    assert ("logits" in card.report["state"]) != on_card
    assert_same_training(ours, card.train(folder, on=overspill))


@pytest.mark.quick
def test_a_plan_repeats_bit_for_bit_in_any_order_of_the_streams(card):
    folder = medium("bf16")
    flags = tight(card, folder, True, 3 * MIB, dtype="bf16", max_steps=2)
    first, second = (card.train(folder, double={"seed": seed}, **flags)[1] for seed in (2, 3))
    assert parity.distance(first, second) == 0 < parity.norm(first.values())


def test_a_checkpoint_goes_on_under_another_budget(card, overspill):
    folder, output = medium(), card.scratch / "out1"
    whole = card.train(folder, save_steps=2)
    parity.drop_export(output)
    card.outputs = 0
    resumed = card.train(folder, resume=True, **tight(card, folder, True, 28 * MIB))
    assert_same_training(resumed, whole)
    assert_same_training(resumed, card.train(folder, on=overspill))


@pytest.mark.parametrize(("stage", "dtype"), [(1, "bf16"), (2, "f16")])
def test_an_offloaded_optimizer_leaves_only_16_bit_weights(card, stage, dtype):
    folder = models.folder(
        "large", "bf16", hidden_size=384, intermediate_size=1536, vocab_size=16000
    )
    offloaded = {"zero_optimization": {"stage": stage, "offload_optimizer": {"device": "cpu"}}}
    config = json.dumps(offloaded | (FP16 if dtype == "f16" else {}))
    rows = models.rows([8, 8])
    flags = {"dtype": dtype, "save_dtype": "bf16", "save_steps": 2, "deepspeed": config}
    card.train(folder, rows, max_steps=2, **flags)
    weights = 2 * card.report["parameters"]
    activations = card.report["gpu_workspace_bytes"]
    activations += resident(card, "activations") + resident(card, "hidden states")
    assert resident(card, "trained weights") >= weights
    ops = 64 * MIB  # scratch space and cuBLAS's workspace, whatever the model
    assert card.counts["peak_device_bytes"] - ops <= 1.1 * weights + activations
    # Up: the first step's two sweeps, and the second's update, but nothing for the checkpoint or
    # the export. Down: each step's gradients.
    assert card.report["gpu_uploaded_bytes"] < 1.04 * 3 * weights
    assert card.report["gpu_downloaded_bytes"] < 1.1 * 2 * weights
    # Of 14 or 16 bytes a parameter in RAM, only the weights and their gradients are pinned.
    assert 2 * weights <= card.report["pinned_bytes"] < 1.2 * 2 * weights


def test_a_13b_model_in_int4_is_resident_on_a_12_gb_card(card):
    sizes = {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 40}
    sizes |= {"num_attention_heads": 40, "vocab_size": 32000, "max_position_embeddings": 4096}
    config = {"model_type": "llama", "dtype": "float16"} | sizes
    (card.scratch / "config.json").write_text(json.dumps(config))
    double = {"free_bytes": 11_000_000_000, "capability": 75}
    card.least(card.scratch, False, dtype="f16", quantize="int4", memory="2GiB", double=double)
    assert resident(card, "weights") > 12.8e9 / 2
    assert card.report["planned_read_bytes_per_pass"] == 0


def test_offload_param_takes_only_the_working_set(card):
    config = zero(stage=3, offload_param={"device": "cpu"})
    card.generate(medium(), deepspeed=config)
    assert resident(card, "weights") == 0
    card.generate(medium(), deepspeed=config, gpu_memory="1GiB")
    assert resident(card, "weights") > 0


@pytest.mark.parametrize("cause", ["asked", "refused"])
def test_pageable_memory_works(card, overspill, cause):
    config = zero(stage=2, offload_optimizer={"device": "cpu", "pin_memory": cause != "asked"})
    folder, double = models.folder("llama"), {"pinnable_bytes": 0} if cause == "refused" else {}
    ours = card.train(folder, deepspeed=config, double=double)
    assert card.report["pinned_bytes"] == 0
    assert card.counts["pageable_bytes"] >= card.report["gpu_uploaded_bytes"]
    assert_same_training(ours, card.train(folder, on=overspill))


def test_the_slots_are_pinned_first_where_little_may_be(card, overspill):
    folder, config = medium(), zero(stage=3, offload_param={"device": "cpu"})
    expected, double = card.generate(folder, overspill), {"pinnable_bytes": 7 * MIB}
    assert_same_text(card.generate(folder, deepspeed=config, double=double), expected)
    assert 0 < card.report["pinned_bytes"] < 5 * MIB  # the back end has 2 MiB of its own
    assert 0.2 < card.counts["pageable_bytes"] / card.counts["uploaded_bytes"] < 0.8
    flags = tight(card, folder, False, 0)  # now the weights come from the disk
    assert_same_text(card.generate(folder, double=double, **flags), expected)
    assert card.counts["pageable_bytes"] < 0.01 * card.counts["uploaded_bytes"]


def test_experts_in_ram_cross_the_bus_from_pinned_memory(card):
    folder = models.folder("mixtral", hidden_size=192, intermediate_size=512)
    card.generate(folder, deepspeed=zero(stage=3, offload_param={"device": "cpu"}))
    assert card.counts["uploaded_bytes"] >= card.report["gpu_uploaded_bytes"]  # none is staged
    assert card.counts["pageable_bytes"] < 0.01 * card.counts["uploaded_bytes"]


@pytest.mark.parametrize("offload", ["none", "cpu"])
def test_calls_to_the_card_do_not_grow_with_the_rows_looked_up(card, offload):
    config, calls = zero(stage=2, offload_optimizer={"device": offload}), []
    for ids in ([5, 6] * 40, list(range(5, 85))):
        card.train(models.folder("llama"), [{"input_ids": ids}], deepspeed=config, max_steps=2)
        calls.append(card.counts["copies"] + card.counts["launches"])
    assert calls[1] < calls[0] + 20


# ---- Calls


def counts_of_a_token(card, folder, lengths, **flags):
    """What one more step of decoding adds to the double's counts."""
    counts = []
    for tokens in (2, 3):
        parity.generate(card, folder, models.rows(lengths), card.scratch, tokens, **flags)
        counts.append(Counter(card.counts))
    return counts[1] - counts[0]


def test_a_resident_7b_takes_under_600_calls_a_token(card):
    """A narrow model has its layers, and like it one tile for each of their tensors."""
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
    config = {"model_type": "llama", "num_hidden_layers": 32, "vocab_size": 32000} | sizes
    (card.scratch / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    double = {"free_bytes": 24 << 30}
    tile = card.least(card.scratch, False, dtype="bf16", memory="2GiB", double=double)[
        "tile_elements"
    ]
    assert resident(card, "weights") > 13.2e9
    assert 4096 * 11008 <= tile >= 4096 * 32000 / 2  # the head has two

    sizes = {"hidden_size": 128, "intermediate_size": 528, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 32}
    narrow = models.folder("llama", "bf16", **sizes)
    # With three pages, attention merges parts, as it does in any longer context.
    token = counts_of_a_token(card, narrow, [130], dtype="bf16", draft="none")
    assert card.report["tile_elements"] >= 128 * 528
    assert 32 * 7 < token["calls"] + 1 < 600


def test_a_steps_events_grow_with_neither_its_context_nor_its_rows(card):
    folder = models.folder("llama", max_position_embeddings=512)
    short, long, many = (
        counts_of_a_token(card, folder, lengths, draft="none") for lengths in ([2], [500], [2] * 40)
    )
    assert 0 < short["events"] == long["events"] == many["events"]
    assert many["calls"] <= short["calls"] + 4


def test_the_logits_of_all_rows_come_down_in_one_pinned_copy(card, overspill):
    folder, rows = models.folder("llama", vocab_size=9000), models.rows([2] * 12)
    token = counts_of_a_token(card, folder, [2] * 12, draft="none")
    assert (token["copies"], token["downloaded_bytes"]) == (1, 12 * 9000 * 4)
    assert token["pageable_bytes"] == 0
    assert_same_text(
        *(parity.generate(on, folder, rows, card.scratch, 2) for on in (card, overspill))
    )


def test_a_loss_in_wider_runs(card, overspill):
    """Of 1,024 ids, for a width of 348."""
    folder = medium(vocab_size=2100, num_hidden_layers=1)
    assert_same_training(
        card.train(folder, max_steps=1), card.train(folder, on=overspill, max_steps=1)
    )


# ---- Streams


def test_uploads_hide_behind_products(card):
    """By the double's model clock, on which this many tokens take as long as their weights."""
    config = zero(stage=3, offload_param={"device": "cpu"})
    parity.evaluate(card, medium(), models.rows([129]), card.scratch, deepspeed=config)
    products, uploads = (card.counts[f"busy_ticks_{stream}"] for stream in (OPS, UPLOADS))
    assert 0.7 < products / uploads < 1.4
    assert card.counts["ticks"] < 1.15 * max(products, uploads)
    assert card.counts["pageable_bytes"] < 0.01 * card.counts["uploaded_bytes"]


def test_a_streamed_steps_small_copies_do_not_wait_behind_its_tiles(card):
    """With them on the copy engine, a step takes 1.25 times as long as its uploads."""
    config = zero(stage=3, offload_param={"device": "cpu"})
    folder = models.folder(
        "llama", "bf16", hidden_size=192, intermediate_size=352, num_hidden_layers=8
    )
    flags, counts = {"deepspeed": config, "lora_rank": 2, "save_strategy": "no"}, []
    for steps in (1, 2):
        card.train(folder, models.rows([32, 32]), max_steps=steps, **flags)
        counts.append(Counter(card.counts))
    step = counts[1] - counts[0]
    products, uploads = (step[f"busy_ticks_{stream}"] for stream in (OPS, UPLOADS))
    assert 0.7 < products / uploads < 1
    assert step["ticks"] < 1.1 * uploads


@pytest.mark.parametrize("stream", [OPS, UPLOADS, DOWNLOADS])
def test_the_double_catches_a_removed_event_wait(card, overspill, stream):
    folder = models.folder("llama")
    config = zero(stage=3, offload_param={"device": "cpu"}, offload_optimizer={"device": "cpu"})
    expected = card.train(folder, on=overspill)
    assert_same_training(card.train(folder, deepspeed=config), expected)
    with pytest.raises(AssertionError):
        ours = card.train(folder, deepspeed=config, double={"deaf_stream": stream})
        assert_same_training(ours, expected)


# ---- Ranks

TWO_CARDS = {"cards": 2}


@pytest.fixture
def pair(card, on):
    """Two ranks. The second keeps its counts apart."""
    own_counts = '[ $RANK = 0 ] || export CUDA_DOUBLE_COUNTS="$CUDA_DOUBLE_COUNTS.$RANK"'
    return Card(on(2, each=own_counts), card.module, card.scratch)


@pytest.mark.parametrize(("stage", "extra"), [(0, None), (2, None), (3, 0)])
def test_each_rank_trains_on_its_own_card(pair, overspill, stage, extra):
    folder = models.folder("llama", vocab_size=2503, intermediate_size=1201)
    flags = {"per_device_train_batch_size": 2, "zero_stage": stage, "threads": 1}
    if extra is not None:
        flags = tight(pair, folder, True, extra, double=TWO_CARDS, **flags)
    ours = pair.train(folder, **{"double": TWO_CARDS} | flags)
    second = json.loads((pair.scratch / "counts.json.1").read_text())
    assert (pair.counts["card"], second["card"]) == (0, 1)
    assert second["launches"] > 0
    assert_same_training(ours, pair.train(folder, on=overspill))


def test_ranks_on_unlike_cards_make_one_plan(pair):
    pair.overspill.each += "; export CUDA_DOUBLE_MULTIPROCESSORS=$((40 + 60 * RANK))"
    report = pair.least(medium(), True, double=TWO_CARDS)
    assert report["gpu_context_bytes"] == (320 + 3 * 100 + 68) * MIB  # the second card's


def test_ranks_generate_in_tensor_parallel(pair, overspill):
    folder = models.folder("llama")
    ours = pair.generate(folder, tensor_parallel=True, double=TWO_CARDS)
    assert_same_text(ours, pair.generate(folder, overspill))


def test_ranks_that_share_a_card_divide_it(pair):
    own = pair.least(medium(), False, double=TWO_CARDS)["gpu_memory_budget_bytes"]
    assert pair.least(medium(), False)["gpu_memory_budget_bytes"] == own // 2
    assert "one rank for each card" in refusal(pair, double={"free_bytes": 500 * MIB})


# ---- Cards and errors


def refusal(run, **flags):
    path = models.write_rows(run.scratch / "prompts.jsonl", PROMPTS)
    result = run("generate", medium(), "--input", path, max_new_tokens=2, status=None, **flags)
    assert result.returncode > 0
    assert not result.stdout
    return result.stderr


@pytest.mark.parametrize(
    ("double", "advice"),
    [
        ({"driver": 0}, "no NVIDIA driver"),
        ({"driver": 11040}, "supports CUDA 11.4"),
        ({"cards": 0}, "CUDA_VISIBLE_DEVICES"),
        ({"capability": 61}, "compute capability 6.1"),
        ({"free_bytes": 200 * MIB}, "end the other programs"),
        ({"taken_bytes": 2000 * MIB}, "no longer has"),
        ({"fault_at": 5}, "illegal memory access"),
    ],
)
def test_a_card_that_will_not_do_is_named(card, double, advice):
    assert advice in refusal(card, double=double)


@pytest.mark.parametrize(("name", "what"), NO_KERNEL.items())
def test_a_block_without_a_kernel_is_refused_by_name(card, name, what):
    result = card("generate", models.folder(name), dry_run=True, status=1)
    assert f"{what} has no CUDA kernel" in result.stderr


def test_a_weight_too_wide_to_convert_is_named(card):
    sizes = {"hidden_size": 4, "num_attention_heads": 2, "num_hidden_layers": 1}
    folder = models.folder("llama", "bf16", intermediate_size=229384, **sizes)
    data = models.write_rows(card.scratch / "rows.jsonl", models.rows([7]))
    assert "229384 wide" in card("eval", folder, data=data, dtype="f32", status=1).stderr


def test_a_small_budget_is_refused_with_the_least(card):
    least = card.least(medium(), False, max_new_tokens=2)["minimum_gpu_memory_bytes"]
    assert f"needs {least} bytes of GPU memory" in refusal(card, gpu_memory=least - 1)


@pytest.mark.usefixtures("card")
def test_the_real_module_loads_and_misses_its_driver(overspill):
    if Path("/dev/nvidiactl").exists():
        pytest.skip("this machine has a driver")
    result = overspill("generate", medium(), prompt="a", device="cuda", status=None)
    assert "no NVIDIA driver is installed" in result.stderr


def test_flags_without_their_module_or_device(overspill):
    def complaint(**flags):
        return overspill("generate", medium(), prompt="a", status=2, **flags).stderr

    assert "no CUDA module" in complaint(device="cuda", env={"OVERSPILL_CUDA_MODULE": "/absent"})
    assert "--gpu-memory needs --device cuda" in complaint(gpu_memory="1GiB")


def test_the_bundle_for_a_real_gpu_runs_on_the_double(card, build):
    subprocess.run([ROOT / "scripts/gpu-bundle.sh", build], check=True)
    assert (build / "gpu-check.tar.gz").stat().st_size < 50e6
    bench = "".join(path.read_text() for path in (build / "gpu-check/bench/support").glob("*.py"))
    imported = set(re.findall(r"^(?:import|from) (\w+)", bench, re.MULTILINE))
    assert imported <= sys.stdlib_module_names | {"bench", "numpy", "overspill", "torch"}
    env = os.environ | {"PYTHON": sys.executable, "OVERSPILL_CUDA_MODULE": str(card.module)}
    env["CUDA_VISIBLE_DEVICES"] = ""

    def check(*flags, **changes):
        line = [build / "gpu-check/run", "--smoke", "--minutes=600", *flags]
        return subprocess.run(line, env=env | changes, capture_output=True, text=True, check=False)

    refused = check(CUDA_DOUBLE_DRIVER="0")
    assert refused.returncode == 1
    (complaint,) = refused.stderr.splitlines()
    assert "no NVIDIA driver is installed" in complaint
    done = check()
    assert done.returncode == 0, done.stdout + done.stderr
    for row in ("ops, updates", "train bf16: off the CPU by", "share of the bus", "we take"):
        assert row in done.stdout
    for row in (
        "mixture, train: repeats",
        "7B: int4, 8 rows",
        "Granite: from RAM",
        "70B: a training step",
    ):
        assert row in done.stdout
    # A fault spoils the context of one group of ops, and the next gets a new one.
    faulty = check("--only=ops", CUDA_DOUBLE_FAULT_AT="1")
    assert faulty.returncode == 1
    assert faulty.stdout.count("illegal memory access") == done.stdout.count("ops, ") > 1
    assert re.search(r"overspill.torch f32 +PyTorch sees no GPU +skipped", done.stdout)
    package = {"PYTHONPATH": str(build / "gpu-check/bin/python")}
    subprocess.run([sys.executable, "-c", "import overspill._native"], env=package, check=True)
