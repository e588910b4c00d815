"""The real GPT-2, SmolLM2 and Granite, from the hub, under budgets far below their size."""

import json
from pathlib import Path

import huggingface_hub
import models
import parity
import peft
import pytest
import torch
import transformers

TEXTS = ["The meaning of life is", "Water boils at 100 degrees Celsius, and it freezes at zero."]


@pytest.fixture(scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def folder(request, tmp_path_factory):
    """Links to the hub's files, but for a config without dropout."""
    patterns = ["*.json", "model.safetensors"]
    source = Path(
        huggingface_hub.snapshot_download(
            request.param, allow_patterns=patterns, ignore_patterns="*/*"
        )
    )
    path = tmp_path_factory.mktemp("real")
    for file in source.iterdir():
        if file.name != "config.json":
            (path / file.name).symlink_to(file)
    config = json.loads((source / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | dict.fromkeys(models.GPT2_DROPOUTS, 0.0)))
    return path


@pytest.fixture(scope="module")
def rows(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [{"input_ids": tokenizer.encode(text)} for text in TEXTS]


def test_greedy_tokens_and_logprobs(overspill, tmp_path, folder, rows):
    outputs = parity.generate(overspill, folder, rows, tmp_path, 5, memory="128MiB")
    parity.assert_greedy(models.load(folder), outputs, 5)


def test_every_gradient(overspill, tmp_path, folder, rows):
    """Against PyTorch in f64: in f32, its own gradients are off by up to 4e-3 here."""
    loss, ours = parity.our_gradients(overspill, folder, rows, tmp_path / "out")
    model = models.load(folder)
    _, theirs = parity.torch_gradients(model, rows)
    model.zero_grad()
    exact_loss, exact = parity.torch_gradients(model.double(), rows)
    assert loss == pytest.approx(exact_loss, rel=parity.ROUNDING)

    def errors(gradients):
        return torch.stack([(gradients[name] - g).norm() / g.norm() for name, g in exact.items()])

    assert errors(ours).median() < errors(theirs).median()
    assert errors(ours).mean() < errors(theirs).mean()
    # A norm's gradient can be what little is left of huge terms, which f32 cannot hold to 1e-4.
    # On SmolLM2, PyTorch's worst is off by 3e-4 to 6e-4, depending on the processor.
    assert errors(ours).max() < 6e-4
    others = [name for name in exact if "norm" not in name and ".ln_" not in name]
    parity.assert_tensors_agree(*({name: side[name] for name in others} for side in (ours, exact)))


@pytest.mark.parametrize("folder", ["openai-community/gpt2"], indirect=True)
def test_five_steps_match_pytorch(overspill, tmp_path, folder, rows):
    log = parity.train(overspill, folder, rows, tmp_path / "out", max_steps=5, memory="3GiB")
    model = models.load(folder).double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 5)
    for step in log:
        loss, _ = parity.torch_gradients(model, rows)
        assert step["loss"] == pytest.approx(loss, rel=parity.ROUNDING)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    parity.assert_tensors_agree(
        parity.read_weights(tmp_path / "out"), dict(model.named_parameters())
    )


@pytest.mark.memory
def test_generates_in_64_mib_and_trains_in_128(overspill, tmp_path, folder):
    flags = {"prompt": TEXTS[0], "max_new_tokens": 3}
    streamed = overspill("generate", folder, memory="64MiB", **flags)
    assert streamed.peak_bytes <= 64 << 20
    assert streamed.stdout == overspill("generate", folder, memory="2GiB", **flags).stdout

    data = models.write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in TEXTS])
    flags = {"data": data, "output_dir": tmp_path / "out", "max_steps": 2}
    assert overspill("train", folder, memory="128MiB", **flags).peak_bytes <= 128 << 20
    first, second = parity.read_log(tmp_path / "out")
    assert second["loss"] < first["loss"]


def test_a_chat_model_answers_a_prompt(overspill):
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    answer = overspill("generate", name, prompt=question, max_new_tokens=12).stdout
    assert answer.startswith("The capital of France is Paris")


def test_a_mixture_generates_and_learns_in_a_tenth_of_its_size(overspill, tmp_path):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    patterns = ["*.json", "model.safetensors"]
    folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    rows = [{"input_ids": transformers.AutoTokenizer.from_pretrained(folder).encode(TEXTS[0])}]
    model = models.load(folder)
    parity.assert_greedy(
        model, parity.generate(overspill, folder, rows, tmp_path, 3, memory="250MiB"), 3
    )

    # The gradient of the first layer has come back through all the others.
    torch.manual_seed(0)
    banks = [f"layers.12.block_sparse_moe.experts.{bank}" for bank in ("gate_up_proj", "down_proj")]
    config = peft.LoraConfig(
        r=2,
        target_modules=["layers.0.self_attn.v_proj"],
        target_parameters=banks,
        init_lora_weights=False,
    )
    model, adapter = peft.get_peft_model(model, config), tmp_path / "adapter"
    model.save_pretrained(adapter)
    loss, gradients = parity.torch_gradients(model, rows)
    our_loss, ours = parity.our_gradients(
        overspill, folder, rows, tmp_path / "out", start=adapter, adapter=adapter, memory="250MiB"
    )
    assert our_loss == pytest.approx(loss, rel=parity.ROUNDING)
    parity.assert_tensors_agree(ours, {n.replace(".default", ""): g for n, g in gradients.items()})
