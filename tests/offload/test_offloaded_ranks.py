"""Offloaded models on ranks, against one plain PyTorch process that takes every rank's batches."""

import copy
import gc
import os
import resource
import signal
import sys
import threading
import time

import peft
import pytest
import torch
import torch.distributed as dist
from forked import exits_of, on_ranks
from offloading import (
    AMPLE,
    MIB,
    TIGHT,
    assert_equal,
    assert_near,
    batch,
    check_clipping_by_nan,
    class_of,
    gradients_of,
    load,
    saved,
    weights_of,
)
from torch import nn

from overspill import InputError, ResourceError, UsageError
from overspill.torch import OffloadAdamW, _fetching, _reducing, load_mapped, offload, usage

SMALL = {"memory": "6MiB", "threads": 1}
RANKS = 3  # with two, the order of a sum would not matter
# With the usual epsilon, Adam turns the rounding of a gradient near zero into a whole step.
SETTINGS = {"lr": 1e-2, "eps": 1e-3}


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(_reducing, "BUCKET_BYTES", 600 << 10)


def language_loss(model, seed):
    return model(**batch(seed, tokens=3)).loss  # so few that each rank leaves some experts out


def train(model, optimizer, counts, loss_of=language_loss, alone=False, first=0):
    """`counts` has, for each step, each rank's number of batches, or None if it has stopped."""
    norms, gradients = [], None
    for step, by_rank in enumerate(counts, first):
        ranks = range(len(by_rank)) if alone else [dist.get_rank()]
        if by_rank[ranks[0]] is None and not alone:
            break
        for rank in ranks:
            for part in range(by_rank[rank] or 0):
                loss = loss_of(model, 100 * step + 10 * part + rank)
                (loss / len(by_rank) if alone else loss).backward()
        gradients = gradients or gradients_of(model)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        optimizer.zero_grad(set_to_none=step != 0 or loss_of is not language_loss)
    return norms, gradients


def assert_moved_alike(ours, theirs, start):
    moves = [{name: each[name] - start[name] for name in start} for each in (ours, theirs)]
    assert_near(*moves, 1e-3)


def assert_same_on_all_ranks(tensors):
    first = copy.deepcopy(tensors)
    for each in first.values():
        dist.broadcast(each, 0)
    assert_equal(tensors, first)


def grow(model, seed):
    """With a layer and an edit that differ by seed, and a frozen layer."""
    torch.manual_seed(seed)
    layers = model.model.layers
    layers[0].requires_grad_(False)
    layers[1].mlp = nn.Sequential(layers[1].mlp, nn.Linear(128, 128))
    nn.init.normal_(layers[2].mlp.down_proj.weight, std=0.01)
    return model


def with_lora(model, seed):
    torch.manual_seed(seed)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def check_training(name, prepare=lambda model, seed: model, budgets=(TIGHT,)):
    counts = [[2, 2, 2], [1, 1, 1]]
    plain = prepare(load(name), 0)
    start = weights_of(plain)
    wanted = train(plain, torch.optim.AdamW(plain.parameters(), **SETTINGS), counts, alone=True)
    results = []
    for budget in budgets:
        model = prepare(load(name, budget), dist.get_rank())
        norms, gradients = train(model, OffloadAdamW(model.parameters(), **SETTINGS), counts)
        results.append((norms, weights_of(model)))
        torch.testing.assert_close(norms, wanted[0], rtol=1e-4, atol=0)
        assert_near(gradients, wanted[1])
        assert_moved_alike(results[-1][1], weights_of(plain), start)
        assert usage(model)["peak_memory_bytes"] <= usage(model)["budget_bytes"]
    assert_equal(results[0], results[-1])
    assert_same_on_all_ranks(results[0][1])
    return model, plain


def test_training_is_pytorchs_and_the_budget_changes_no_bit():
    def work():
        model, plain = check_training("llama", grow, (AMPLE, TIGHT))
        plain.load_state_dict(weights_of(model))
        asked = {"inputs": batch(dist.get_rank(), 3)["input_ids"], "do_sample": False}
        asked["max_new_tokens"] = 1 + 2 * dist.get_rank()
        assert_equal(model.generate(**asked), plain.generate(**asked))
        with pytest.raises(UsageError, match="without DistributedDataParallel"):
            nn.parallel.DistributedDataParallel(model)
        check_training("llama", with_lora)
        _fetching.PIECE_BYTES = 400 << 10  # which cuts its experts, its embedding and its head
        check_training("mixtral")

    for name in "llama", "mixtral":
        load(name)
    on_ranks(RANKS, work)


class Branches(nn.Module):
    """Ranks take its branches in different orders, and leave some out. No rank takes the last."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.register_buffer("projection", torch.randn(8, 300))
        self.image = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        self.branches = nn.ModuleList(nn.Linear(300, 300) for _ in range(5))
        self.branches[1].bias.data = self.branches[0].bias.data
        self.gain = nn.Parameter(torch.rand(()))

    def forward(self, seed):
        draws = torch.Generator().manual_seed(seed)
        values = self.image(torch.randn(4, 2, 2, 2, generator=draws)).flatten(1) @ self.projection
        for each in torch.randperm(4, generator=draws)[: 1 + seed % 3]:
            values = self.branches[each](values).tanh()
        return self.gain * values.square().mean()


def check_uneven(counts, kind=OffloadAdamW, after=dist.barrier, epochs=1):
    """The temperature is the optimizer's, and outside the model."""
    is_ours = kind is OffloadAdamW

    def run(model, kind, seed, alone):
        temperature = nn.Parameter(torch.tensor([1.0 + seed * is_ours]), requires_grad=is_ours)
        optimizer = kind([*model.parameters(), temperature], lr=1e-2)
        for epoch in range(epochs):
            train(model, optimizer, counts, lambda m, s: m(s) * temperature, alone, 10 * epoch)
            if not alone and after:
                after()
        return optimizer, weights_of(model) | {"temperature": temperature.detach()}

    plain = Branches(0)
    start = weights_of(plain) | {"temperature": torch.ones(1)}
    theirs, wanted = run(plain, lambda *a, **k: torch.optim.AdamW(*a, **k, eps=1e-3), 0, True)
    model = offload(Branches(dist.get_rank()), **TIGHT)
    ours, got = run(model, lambda *a, **k: kind(*a, **k, eps=1e-3), dist.get_rank(), False)
    if after or counts[-1][dist.get_rank()] is not None:
        assert_moved_alike(got, wanted, start)
    if after and is_ours and not dist.get_rank():
        states = [each.state_dict()["state"] for each in (ours, theirs)]
        assert states[0].keys() == states[1].keys()
        for key, entry in states[1].items():
            assert_near(states[0][key], entry, 1e-4)


def test_ranks_that_route_differently_or_finish_early():
    def work():
        check_uneven([[1, 1, 1], [1, 3, 2], [0, 1, 2]])
        check_uneven([[1, 1, 1], [None, 1, 1], [None, None, 2]], epochs=2)
        check_uneven([[None, 1, 1], [None, 1, 1]])
        check_uneven([[1, 2, 1], [1, 1, None]], torch.optim.AdamW)
        check_uneven([[1, 1, 1], [1, None, 1], [1, None, None]], after=None)

    on_ranks(RANKS, work)


def test_a_gradient_that_is_clipped_by_nan_is_stepped_as_in_pytorch():
    on_ranks(2, lambda: check_clipping_by_nan(SMALL))


def test_each_rank_holds_only_its_share():
    def held_bytes(model):
        """Once every rank has said what it has dropped."""
        gc.collect()
        for _ in range(2):
            offload(model)
        return usage(model)["disk_bytes"]

    def work():
        model = offload(nn.Sequential(*(nn.Linear(384, 384) for _ in range(48))), **SMALL)
        share = sum(each.nbytes for each in model.parameters()) / RANKS
        assert share - 6 * MIB < usage(model)["disk_written_bytes"] < 1.1 * share
        optimizer = OffloadAdamW(model.parameters())
        model(torch.ones(384)).sum().backward()
        assert held_bytes(model) < 2.2 * share
        optimizer.step()
        assert held_bytes(model) < 4.4 * share
        model.free_optimizer_and_scheduler()
        assert held_bytes(model) < 1.1 * share

        own = offload(Branches(dist.get_rank()), shard=False, **TIGHT)
        own(0).backward()
        assert_equal(weights_of(own), Branches(dist.get_rank()).state_dict())
        with pytest.raises(UsageError, match="differ in the shape or type of weight"):
            offload(nn.Linear(3, 3 + dist.get_rank()))

    on_ranks(RANKS, work)


def test_rank_zero_saves_alone_and_any_count_resumes(folder):
    def resumed(source, steps, target):
        size = dist.get_world_size() if dist.is_initialized() else 1
        model = load("llama", SMALL, dtype=torch.bfloat16)
        optimizer = OffloadAdamW(model.parameters(), **SETTINGS)
        if source:
            model.load_state_dict((loaded := load_mapped(folder / source))["model"])
            optimizer.load_state_dict(loaded["optimizer"])
        if steps:
            train(model, optimizer, [[1] * size] * len(steps), first=steps[0])
        if size > 1:
            optimizer.load_state_dict(own := optimizer.state_dict())  # as accelerate does
            torch.save(own, folder / f"share{dist.get_rank()}")
        if size == 1 or not dist.get_rank():
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, folder / target)
        return model, optimizer

    def on_three():
        resumed(None, [2, 3], "whole")
        resumed(None, [2], "half")
        dist.barrier()
        model, optimizer = resumed("half", [3], "resumed")
        dist.barrier()
        with pytest.raises((InputError, ResourceError), match="only one rank's share"):
            optimizer.load_state_dict(load_mapped(folder / "share1"))
        rank = dist.get_rank()
        dist.destroy_process_group()
        if not rank:  # the others end their scripts
            model.save_pretrained(folder / "model")

    load("llama")
    on_ranks(RANKS, on_three)
    on_ranks(2, lambda: resumed("whole", [], "two"))
    resumed("two", [], "one")
    whole = load_mapped(folder / "whole")
    for other in (load_mapped(folder / name) for name in ("resumed", "two", "one")):
        assert_equal(other["model"], whole["model"])
        assert_equal(other["optimizer"]["state"], whole["optimizer"]["state"])
    assert_equal(class_of("llama").from_pretrained(folder / "model").state_dict(), whole["model"])


def trained_branches():
    model = offload(Branches(0), **TIGHT)
    optimizer = OffloadAdamW(model.parameters())
    train(model, optimizer, [[1, 1]], Branches.__call__)
    return model, optimizer


def test_a_killed_rank_is_named_and_spares_the_last_save(folder):
    def work():
        model = load("llama", TIGHT)
        optimizer = OffloadAdamW(model.parameters())
        train(model, optimizer, [[1, 1]])
        dist.barrier()
        if dist.get_rank():
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(ResourceError, match="rank 1 has ended"):
            train(model, optimizer, [[1, 1]])
        with pytest.raises(ResourceError, match="rank 1 has ended"):
            model.save_pretrained(folder / "model")

    load("llama").save_pretrained(folder / "model")
    assert exits_of(2, work) == [0, -signal.SIGKILL]
    assert_equal(
        class_of("llama").from_pretrained(folder / "model").state_dict(), weights_of(load("llama"))
    )
    assert sorted(os.listdir(folder / "model")) == sorted(os.listdir(saved("llama")))


def test_a_full_disk_or_ctrl_c_on_one_rank_is_an_error_on_all(folder):
    def work():
        rank, layers = dist.get_rank(), [nn.Linear(384, 384) for _ in range(16)]
        model = offload(nn.Sequential(*layers), **SMALL)
        optimizer, before = OffloadAdamW(model.parameters()), weights_of(model)
        model(torch.ones(384)).sum().backward()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (6 * MIB, limits[1]) if rank else limits)
        with pytest.raises(
            ResourceError, match="too large" if rank else "rank 1 failed.*too large"
        ):
            optimizer.step()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert_equal(weights_of(model), before)
        optimizer.step()
        after = weights_of(model)
        assert not after["15.bias"].equal(before["15.bias"])

        if rank:  # while it waits for rank 0
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                optimizer.step()
            (folder / "interrupted").touch()
        while not (folder / "interrupted").exists():
            time.sleep(0.01)
        with pytest.raises(ResourceError, match="rank 1 was interrupted"):
            optimizer.step()
        assert_equal(weights_of(model), after)

    on_ranks(2, work)


def test_a_rank_that_exits_does_not_keep_the_others_in_a_barrier():
    def work():
        trained_branches()
        if dist.get_rank():
            sys.exit()
        with pytest.raises(RuntimeError, match="onnection"):
            dist.barrier()

    on_ranks(2, work)
