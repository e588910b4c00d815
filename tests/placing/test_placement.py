"""The budget, the threads and the batch never change a bit, and the budget holds."""

import models
import parity
import pytest
from placement import AMPLE, PROMPTS, ROWS, Job


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("command", ["generate", "eval", "train"])
def test_streamed_model_gives_the_same_bits(overspill, tmp_path, command, dtype):
    job = Job(overspill, tmp_path, command, models.folder("large", dtype), dtype=dtype)
    middle = (40 if command == "train" else 8) << 20
    ample, smallest, *_ = job.assert_same_bits([(1, 0), (2, 0), (2, middle), (1, AMPLE)])
    if command != "eval":  # which reads each weight once, wherever it is kept
        assert smallest["disk_read_bytes"] > 2 * ample["disk_read_bytes"]


@pytest.mark.quick
@pytest.mark.parametrize("command", ["generate", "train"])
@pytest.mark.parametrize("name", [*models.FAMILIES, "opt-350m", "phi3-longrope"])
def test_every_family_gives_the_same_bits(overspill, tmp_path, name, command):
    dropouts = dict.fromkeys(models.DROPOUTS, 0.1)
    folder = models.copy(models.folder(name), tmp_path / "model", **dropouts)
    Job(overspill, tmp_path, command, folder, dtype="bf16").assert_same_bits([(1, 0)])


@pytest.mark.parametrize("command", ["generate", "train"])
@pytest.mark.parametrize("name", ["large", "gpt_oss", "deepseek_v3"])
def test_many_threads_give_the_same_bits(overspill, tmp_path, name, command):
    sampled = {"temperature": 0.8, "top_p": 0.9, "seed": 1} if command == "generate" else {}
    job = Job(overspill, tmp_path, command, models.folder(name), dtype="bf16", **sampled)
    job.assert_same_bits([(37, 0), (64, AMPLE)])


def test_weights_stored_transposed_give_the_same_bits_in_tiles(overspill, tmp_path):
    folder = models.folder("gpt2", n_embd=618, n_layer=1, vocab_size=3001)
    Job(overspill, tmp_path, "train", folder, dtype="bf16").assert_same_bits([(1, 0)])


def test_logits_give_the_same_bits_kept_spilled_or_computed_again(overspill, tmp_path, monkeypatch):
    """Spilling pays only in a wide model, and a step that keeps the cores busy."""
    monkeypatch.setenv("OVERSPILL_CPU", "portable")  # faster levels would rather compute again
    sizes = {"vocab_size": 3001, "hidden_size": 1120, "num_attention_heads": 4, "head_dim": 16}
    folder = models.folder("llama", "bf16", num_hidden_layers=1, **sizes)
    step = {"max_steps": 1, "per_device_train_batch_size": 16, "gradient_accumulation_steps": 1}
    job = Job(overspill, tmp_path, "train", folder, models.rows([121] * 16), **step)
    reports = job.assert_same_bits([(1, 16 << 20), (1, 0)])
    kept, spilled, absent = (report["state"].get("logits") for report in reports)
    assert kept["resident_bytes"] == kept["bytes"]
    assert spilled["resident_bytes"] < spilled["bytes"]
    assert absent is None

    job.flags["eval_data"] = tmp_path / "rows.jsonl"  # whose logits nothing reads back
    job.run(memory=job.minimum(1) + (16 << 20), threads=1)
    assert job.report["state"]["logits"]["resident_bytes"] < spilled["bytes"] / 2
    assert job.report["disk_written_bytes"] < reports[1]["disk_written_bytes"] + kept["bytes"] / 4


def test_lora_gives_the_same_bits(overspill, tmp_path):
    flags = {"lora_rank": 5, "lora_target_modules": "all-linear"}
    job = Job(overspill, tmp_path, "train", models.folder("large", "bf16"), **flags)
    job.assert_same_bits([(1, 0), (2, 8 << 20)])


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "gemma3_text",
        "gemma4_text",
        "gpt_oss",
        "qwen3_5_text",
        "qwen4_moe_text",
        "deepseek_v3",
        "bloom",
        "phi3-longrope",
    ],
)
def test_output_does_not_depend_on_the_batch(overspill, tmp_path, name):
    def generate(prompts, **flags):
        folder = models.folder(name)
        return parity.generate(overspill, folder, prompts, tmp_path, 40, dtype="bf16", **flags)

    together = generate(PROMPTS)
    assert [generate([prompt])[0] for prompt in PROMPTS] == together
    assert generate(PROMPTS[::-1], batch_size=2) == together[::-1]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_output_does_not_depend_on_padding(overspill, tmp_path, name):
    ids = PROMPTS[0]["input_ids"]
    rows = [
        {"input_ids": [2] * left + ids + [2] * right}
        | {"attention_mask": [0] * left + [1] * len(ids) + [0] * right}
        for left, right in [(0, 0), (70, 0), (0, 5)]
    ]
    outputs = parity.generate(overspill, models.folder(name), rows, tmp_path, 9)
    bare, *padded = ((row["token_ids"], row["logprobs"]) for row in outputs)
    assert padded == [bare] * 2


def test_streamed_gradients_are_pytorchs(overspill, tmp_path):
    folder = models.folder("large")
    flags = parity.LINEAR_STEP | {
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 1,
    }
    minimum = Job(overspill, tmp_path, "train", folder, dtype="f32", **flags).minimum(2)
    _, ours = parity.our_gradients(
        overspill, folder, ROWS, tmp_path / "out", memory=minimum, threads=2
    )
    parity.assert_tensors_agree(ours, parity.torch_gradients(models.load(folder), ROWS)[1])
