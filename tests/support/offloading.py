"""Small models for overspill.torch, and training them with and without a budget."""

import contextlib
import copy
import functools
import tempfile
from pathlib import Path

import torch
import transformers
from command import BUILD

from overspill.torch import OffloadAdamW, from_pretrained, gather, offload

MIB = 1 << 20
TIGHT = {"memory": "4MiB", "threads": 1}
AMPLE = {"memory": "1GiB", "threads": 2}
VOCABULARY = 1000

_DECODER = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
_GATED = _DECODER | {"num_key_value_heads": 2, "intermediate_size": 256}
_ROUTED = _GATED | {"intermediate_size": 64, "num_local_experts": 12, "num_experts_per_tok": 2}
_T5 = {"d_model": 128, "d_ff": 256, "d_kv": 32, "num_heads": 4, "num_layers": 2}
CONFIGS = {
    "llama": _GATED | {"tie_word_embeddings": True},
    "gpt2": _DECODER | {"n_positions": 128},
    "mixtral": _ROUTED,  # transformers fuses its experts as it loads them
    "granitemoe": _ROUTED,
    "t5": _T5 | {"decoder_start_token_id": 0},
}
_scratch = tempfile.TemporaryDirectory(prefix="offloading-", dir=BUILD)


def class_of(name):
    return transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM


@functools.cache
def saved(name, dtype=torch.float32):
    torch.manual_seed(0)
    special = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | special)
    path = Path(tempfile.mkdtemp(dir=_scratch.name))
    class_of(name).from_config(config).to(dtype).save_pretrained(path)
    return path


def load(name, budget=None, **options):
    """Without a budget, transformers' own. Its weights are copied out of the file's mapping, since
    a kernel's bits may depend on their alignment."""
    if budget is None:
        return copy.deepcopy(class_of(name).from_pretrained(saved(name), **options))
    return from_pretrained(saved(name), class_of(name), **budget, **options)


def batch(seed, tokens=24):
    ids = torch.randint(VOCABULARY, (2, tokens), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids}


def optimizer_of(model, kind=OffloadAdamW, **options):
    return kind([each for each in model.parameters() if each.requires_grad], lr=1e-3, **options)


def train(model, optimizer, steps, autocast=False, set_to_none=True):
    """With accumulation, clipping and dropout. Returns the losses and the norms."""
    figures = []
    for step in steps:
        torch.manual_seed(step)
        for part in range(2):
            with torch.autocast("cpu") if autocast else contextlib.nullcontext():
                loss = model(**batch(2 * step + part)).loss
            loss.backward()
        figures += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()]
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 / (1 + step)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    return figures


def weights_of(model):
    return {name: gather(each) for name, each in model.state_dict().items()}


def gradients_of(model):
    return {name: gather(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=False)


def assert_near(ours, theirs, share=1e-5):
    """Each tensor, against its own size."""
    assert ours.keys() == theirs.keys()
    for name, wanted in theirs.items():
        assert (ours[name] - wanted).norm() <= share * wanted.norm(), name


def status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field + ":"))


def check_clipping_by_nan(budget):
    plain = torch.nn.Linear(3, 3)
    ours = offload(copy.deepcopy(plain), **budget)
    for model, optimizer in (plain, torch.optim.AdamW), (ours, OffloadAdamW):
        model(torch.tensor([1, 2, torch.nan])).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer(model.parameters()).step()
        assert model.bias.isnan().all()
    for found, wanted in zip(ours.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(gather(found), wanted, rtol=0, atol=0, equal_nan=True)
