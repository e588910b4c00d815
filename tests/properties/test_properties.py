"""Whatever the model, the job, the budget and the threads: the budget holds, and no bit changes.

Each seed draws one case, of each family in turn. $OVERSPILL_DRAWS says how many to run; without it,
every family gets one.
"""

import json
import os
import random
import shutil

import models
import parity
import pytest

MIB = 1 << 20
NAMES = sorted([*models.ALL_FAMILIES, "opt-350m", "llama-biased", "llama-yarn"])
SEEDS = range(int(os.environ.get("OVERSPILL_DRAWS", len(NAMES))))
COMMANDS = ["train", "generate", "train", "eval", "generate"]


def spread(draw, least, most):
    """Small values are as likely as large ones."""
    return round(least * (most / least) ** draw.random())


def draw_model(draw, name, scratch):
    """Returns the size of its vocabulary, and whether it has experts."""
    usual = models.MODELS[name][1]
    key_heads, group = draw.randint(1, 3), 1 if "kv_lora_rank" in usual else draw.randint(1, 3)
    head_size = 2 * spread(draw, 2, 32)
    layers = draw.randint(1 + usual.get("first_k_dense_replace", 0), 3)
    heads, width = key_heads * group, key_heads * group * head_size
    drawn = {
        **dict.fromkeys(["hidden_size", "n_embd"], width),
        **dict.fromkeys(["intermediate_size", "ffn_dim"], spread(draw, 5, 2000)),
        **dict.fromkeys(["num_hidden_layers", "n_layer"], layers),
        **dict.fromkeys(["num_attention_heads", "n_head"], heads),
        "num_key_value_heads": key_heads,
        "head_dim": 2 * spread(draw, 2, 32),
        "sliding_window": spread(draw, 2, 200),
        "layer_types": (3 * usual.get("layer_types", []))[:layers],
        **{key: spread(draw, 5, 500) for key in ("moe_intermediate_size", "kv_lora_rank")},
        **{
            key: draw.choice([16, 48, spread(draw, 2, 90)])
            for key in ("qk_nope_head_dim", "v_head_dim")
        },
    }
    shape = {key: value for key, value in drawn.items() if key in usual}
    shape |= {"vocab_size": spread(draw, 50, 20_000), "tie_word_embeddings": draw.random() < 0.5}
    if "num_kv_shared_layers" in usual:  # the last layers need those before them
        del shape["num_hidden_layers"], shape["layer_types"]
        shape["vocab_size_per_layer_input"] = shape["vocab_size"]
    if "indexer_budget" in usual:
        ratio = 2 ** draw.randint(0, 4)
        shape["indexer_head_dim"] = shape["head_dim"] + draw.randint(0, 9)
        shape |= {"indexer_compress_ratio": ratio, "indexer_budget": ratio * spread(draw, 1, 8)}
    if "ple_layer_ids" in usual:
        shape["ngram_vocab_size_base"] = spread(draw, 30, 20_000)
    stored = draw.choice(list(models.DTYPES))
    print(name, stored, shape)
    model = models.build(name, **shape | dict.fromkeys(models.DROPOUTS, draw.choice([0.0, 0.1])))
    model.to(models.DTYPES[stored]).save_pretrained(scratch / "model")
    return shape["vocab_size"], any(".experts." in key for key in model.state_dict())


def draw_flags(draw, command, has_experts):
    flags = {"dtype": draw.choice(list(models.DTYPES))}
    quantized = {"quantize": draw.choice(["int8", "int4"])}
    if command == "train":
        lora = {"lora_rank": draw.randint(1, 9)}
        if has_experts and draw.random() < 0.7:
            lora["lora_target_parameters"] = draw.choice(["down_proj", "gate_up_proj,down_proj"])
        flags |= {
            "max_steps": 3,
            "save_steps": 2,
            "learning_rate": 1e-3,
            "per_device_train_batch_size": draw.randint(1, 3),
            "gradient_accumulation_steps": draw.randint(1, 2),
        }
        flags |= draw.choice([{}, {}, {"optim": "adamw_8bit"}, lora, lora | quantized])
        return flags | draw.choice([{}, {"packing": True, "max_length": 200}])
    flags |= draw.choice([{}, {}, quantized])
    if command == "generate":
        flags |= {"max_new_tokens": draw.randint(1, 12), "temperature": draw.choice([0, 0.8])}
    return flags


def draw_placement(draw, command, scratch):
    """Flags that must change no result, but for the budget."""
    flags = {"threads": draw.randint(1, 5), "offload_dir": scratch / f"spill-{draw.random()}"}
    if command == "generate":
        flags |= draw.choice([{}, {"batch_size": draw.randint(1, 3)}, {"draft": "none"}])
    if command == "train":
        places = [key for key in ("offload_param", "offload_optimizer") if draw.random() < 0.5]
        zero = {"stage": 3} | {key: {"device": "nvme"} for key in places}
        flags["deepspeed"] = scratch / "placement.json"
        flags["deepspeed"].write_text(json.dumps({"zero_optimization": zero}))
        flags |= draw.choice([{}, {"gradient_checkpointing": True}])
    return flags


@pytest.mark.memory
@pytest.mark.parametrize("seed", SEEDS)
def test_the_budget_holds_and_changes_no_bit(paced, seed):
    draw, scratch = random.Random(seed), paced.cache / f"draw-{seed}"
    turn, family = divmod(seed, len(NAMES))
    command = COMMANDS[(family + turn) % len(COMMANDS)]
    vocabulary, has_experts = draw_model(draw, NAMES[family], scratch)
    lengths = [spread(draw, 2, 200) for _ in range(draw.randint(1, 9))]
    rows = models.write_rows(scratch / "rows.jsonl", models.rows(lengths, seed, vocabulary))
    job = draw_flags(draw, command, has_experts)
    words = [command, scratch / "model", "--input" if command == "generate" else "--data", rows]
    output, report = scratch / "out", scratch / "report.json"
    if command == "train":
        job["output_dir"] = output

    def run(**flags):
        print(command, job | flags)
        result = paced(*words, report=report, **job | flags)
        assert result.peak_bytes <= flags["memory"]
        if command != "train" or "dry_run" in flags:
            return result.stdout
        assert ("Going on from" in result.stderr) == ("resume" in flags)
        (weights,) = output.glob("*.safetensors")
        return [row | parity.UNTIMED for row in parity.read_log(output)], hash(weights.read_bytes())

    def run_anywhere(spare_bytes, **flags):
        flags |= draw_placement(draw, command, scratch)
        run(dry_run=True, memory=4096 * MIB, **flags)
        least = json.loads(report.read_text())["minimum_memory_bytes"]
        return run(memory=least + spare_bytes, **flags)

    expected = run(memory=4096 * MIB, threads=2, offload_dir=scratch / "spill")
    spares = [0, spread(draw, 10_000, 40 * MIB)]
    draw.shuffle(spares)
    shutil.rmtree(output, ignore_errors=True)
    assert run_anywhere(spares[0]) == expected
    parity.drop_export(output)
    assert run_anywhere(spares[1], **{"resume": True} if command == "train" else {}) == expected
    shutil.rmtree(scratch)
