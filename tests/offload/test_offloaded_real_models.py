"""Real weights under budgets far below their size, and the process's memory while they run."""

import gc
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from offloading import MIB, assert_near, gradients_of, saved, status_bytes

from overspill.torch import OffloadAdamW, from_pretrained, load_mapped, usage

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def downloaded(name):
    patterns = ["*.json", "model*.safetensors", "*.model"]
    return huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")


def both(name, kind, memory):
    path = downloaded(name)
    return from_pretrained(path, kind, memory=memory), kind.from_pretrained(path)


def assert_gradients_agree(models, **inputs):
    for model in models:
        model(**inputs).loss.backward()
    ours, theirs = map(gradients_of, models)
    flat = [{"all": torch.cat([each.flatten() for each in g.values()])} for g in (ours, theirs)]
    assert_near(*flat, 1e-4)


def test_flan_t5_translates_and_learns():
    models = both("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM, "192MiB")
    tokenizer = transformers.AutoTokenizer.from_pretrained(models[0].name_or_path)
    inputs = tokenizer("Translate to German: The house is old.", return_tensors="pt")
    ours, theirs = (model.generate(**inputs, max_new_tokens=8) for model in models)
    assert ours.equal(theirs) and "Haus" in tokenizer.decode(ours[0])
    assert_gradients_agree(models, **inputs, labels=ours[:, 1:].clone())


def test_vit_learns():
    models = both(
        "google/vit-base-patch16-224", transformers.AutoModelForImageClassification, "64MiB"
    )
    image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    assert_gradients_agree(models, pixel_values=image, labels=torch.tensor([3]))


def test_granite_decodes_in_half_its_size_and_reads_only_its_experts():
    model, plain = both(GRANITE, transformers.AutoModelForCausalLM, "1272MiB")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    with torch.no_grad():
        model(torch.tensor([[5]]))
    sizes = {name: each.nbytes for name, each in model.named_parameters()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    routed = model.config.num_experts_per_tok / model.config.num_local_experts
    wanted = sum(sizes.values()) - experts * (1 - routed)
    assert usage(model)["disk_read_bytes"] == pytest.approx(wanted, rel=0.02)
    inputs = tokenizer("The capital of France is", return_tensors="pt")
    ours, theirs = (each.generate(**inputs, max_new_tokens=3) for each in (model, plain))
    assert ours.equal(theirs)


@pytest.mark.memory
def test_the_process_stays_near_the_budget_in_every_phase(folder):
    def run(path, memory):
        model = from_pretrained(path, transformers.AutoModelForSeq2SeqLM, memory=memory)
        optimizer, ids = OffloadAdamW(model.train().parameters()), torch.arange(384).view(2, -1)
        model(ids, labels=ids[:, :8].clone()).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        model.eval().generate(ids, max_new_tokens=2)
        model.save_pretrained(folder / "model")
        torch.save([model.state_dict(), optimizer.state_dict()], folder / "checkpoint")
        for each, state in zip((model, optimizer), load_mapped(folder / "checkpoint"), strict=True):
            each.load_state_dict(state)

    path = downloaded("google/flan-t5-small")  # 1.2 GiB with its gradients and its state
    run(saved("t5"), "8MiB")  # loads PyTorch's code
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    run(path, "192MiB")
    # Outside it: a piece of a gradient, the attention of a layer, and pages that torch.save reads.
    assert status_bytes("VmHWM") - before < (192 + 128) * MIB
