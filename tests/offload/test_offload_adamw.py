"""overspill.torch.OffloadAdamW against torch.optim.AdamW: alone, among ranks and in frameworks."""

import contextlib
import copy
import functools
import gc
import io
import multiprocessing
import os
import re
import runpy
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import lightning
import models
import pytest
import recipes
import torch
import torch.distributed as dist
import transformers
from command import ROOT
from forked import on_ranks
from offloading import assert_equal
from torch.nn import Parameter

from overspill import BudgetError, InputError, ResourceError, UnsupportedError, UsageError
from overspill.torch import OffloadAdamW, _flat, _mapped, _ranks, load_mapped
from overspill.torch.lightning import MappedCheckpointIO
from overspill.torch.trainer import Trainer as MappedTrainer

MIB = 1 << 20
TIGHT = {"memory": "2816KiB", "threads": 1}


def drawn(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def awkward(dtype):
    """Large, ragged, tiny, empty, and of several layouts."""
    shapes = [(401, 501), (4096,), (), (0, 3), (7,), (301, 203), (6, 5, 4, 3), (50, 40)]
    values = [drawn(shape, seed).to(dtype) for seed, shape in enumerate(shapes)]
    values[5] = values[5].T
    values[6] = values[6].contiguous(memory_format=torch.channels_last)
    values[7] = values[7][::2, 3:]
    return [Parameter(value) for value in values]


def in_f32(parameters):
    return [Parameter(each.detach().float().clone()) for each in parameters]


def run(optimizer, steps, rounded_to=None):
    """Seeded gradients. Each parameter goes without one now and then."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for step in steps:
        for i, each in enumerate(parameters):
            gradient = drawn(each.shape, 100 * step + i).to(rounded_to or each.dtype)
            each.grad = gradient.to(each.dtype) if (step + i) % 4 != 3 else None
        optimizer.step()


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2e-6, atol=1e-6)


def assert_follows(optimizer, reference):
    """The reference steps f32 copies of the parameters."""
    ours, theirs = optimizer.state_dict()["state"], reference.state_dict()["state"]
    assert ours.keys() == theirs.keys()
    weights, wanted = (
        [each.detach() for group in which.param_groups for each in group["params"]]
        for which in (optimizer, reference)
    )
    for key, state in ours.items():
        assert ("master" in state) == (weights[key].dtype != torch.float32)
        master = state.pop("master", weights[key])
        assert_close(master, wanted[key])
        assert_equal(weights[key], master.to(weights[key].dtype))
        assert_close(state, theirs[key])


@pytest.mark.quick
@pytest.mark.parametrize("dtype", models.DTYPES.values(), ids=list(models.DTYPES))
def test_it_follows_adamw_with_the_same_bits_in_any_budget(dtype):
    def train(kind, parameters, **options):
        groups = [
            {"params": parameters[:2], "betas": (0.8, 0.95), "weight_decay": 0.3},
            {"params": parameters[2:5], "lr": torch.tensor(3e-2), "maximize": True, "eps": 1e-3},
        ]
        optimizer = kind(groups, lr=1e-2, **options)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=9)
        for step in range(6):
            run(optimizer, [step], dtype)
            scheduler.step()
        optimizer.add_param_group({"params": parameters[5:]})
        run(optimizer, range(6, 10), dtype)
        return optimizer

    reference = train(torch.optim.AdamW, in_f32(awkward(dtype)))
    ample = train(OffloadAdamW, first := awkward(dtype), threads=3)
    tight = train(OffloadAdamW, second := awkward(dtype), **TIGHT)
    # How often a tile is read again varies: it may still be in its slot, waiting for the disk.
    assert tight.usage()["disk_read_bytes"] > tight.usage()["disk_bytes"] > MIB
    assert_follows(tight, reference)
    assert_equal(first, second)
    assert_equal(ample.state_dict()["state"], tight.state_dict()["state"])


def test_runs_of_any_layout_are_read_and_written_in_order():
    tensor = torch.zeros(3, 2, 8).permute(2, 0, 1)[::2]
    for stop in range(1, 25):
        for start in range(stop):
            tensor.zero_()
            _flat.write(tensor, start, values := torch.arange(1.0, 1 + stop - start))
            assert tensor.flatten().tolist() == [0] * start + values.tolist() + [0] * (24 - stop)
            _flat.read(tensor, start, back := torch.empty(stop - start))
            assert back.equal(values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_weight_changed_from_outside_replaces_its_master(dtype):
    ours = awkward(dtype)
    theirs = in_f32(ours)
    optimizer, reference = OffloadAdamW(ours, **TIGHT), torch.optim.AdamW(theirs)
    for step in range(4):
        run(optimizer, [4 * step], dtype)
        run(reference, [4 * step], dtype)
        assert_follows(optimizer, reference)
        for mine, other in zip(ours, theirs, strict=True):
            chosen = (drawn(mine.shape, step) > 0.5) & (mine != 0)
            mine.data[chosen] *= -(step % 2)  # pruned or negated, unseen by the version counter
            other.data[chosen] = mine.data[chosen].float()


@pytest.mark.parametrize("model_first", [True, False])
def test_a_saved_state_is_a_snapshot_that_resumes_bit_for_bit(folder, model_first):
    model = torch.nn.ParameterList(awkward(torch.bfloat16))
    with OffloadAdamW(model.parameters(), lr=1e-2, **TIGHT) as optimizer:
        run(optimizer, range(2))
        saved = {"model": copy.deepcopy(model.state_dict()), "optimizer": optimizer.state_dict()}
        run(optimizer, range(2, 5))
        wanted = optimizer.state_dict()["state"]
    torch.save(saved, folder / "saved")
    assert os.listdir(folder / "overspill") == []

    loaded = torch.load(folder / "saved", weights_only=True)
    resumed = torch.nn.ParameterList(awkward(torch.bfloat16))
    optimizer = OffloadAdamW(resumed.parameters(), lr=0.5)
    run(optimizer, range(7, 10))  # state that must be forgotten
    for name, target in [("model", resumed), ("optimizer", optimizer)][:: 1 if model_first else -1]:
        target.load_state_dict(loaded[name])
    run(optimizer, range(2, 5))
    assert_equal(resumed.state_dict(), model.state_dict())
    assert_equal(optimizer.state_dict()["state"], wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_goes_on_from_the_state_dict_of_adamw(dtype):
    ours = awkward(dtype)
    run(plain := torch.optim.AdamW(ours, lr=1e-2, betas=(0.7, 0.9)), range(3))
    optimizer, reference = OffloadAdamW(ours, **TIGHT), torch.optim.AdamW(in_f32(ours))
    optimizer.load_state_dict(plain.state_dict())
    with torch.optim.preserve_state_dtype_on_load(False):
        reference.load_state_dict(plain.state_dict())
    run(optimizer, range(3, 6), dtype)
    run(reference, range(3, 6), dtype)
    assert_follows(optimizer, reference)


def test_adamw_and_a_copy_go_on_from_it():
    run(optimizer := OffloadAdamW(ours := awkward(torch.float32), lr=1e-2, **TIGHT), range(3))
    reference, twin = torch.optim.AdamW(in_f32(ours)), copy.deepcopy(optimizer)
    reference.load_state_dict(optimizer.state_dict())
    for each in optimizer, reference, twin:
        run(each, range(3, 6))
    assert_follows(optimizer, reference)
    assert_follows(twin, reference)


def test_closures_tied_frozen_and_reset_parameters():
    def train(kind):
        weight, frozen = Parameter(drawn((5, 5), 1)), Parameter(drawn((999, 999), 2), False)
        alias = Parameter(weight.data)
        optimizer = kind([weight, alias, frozen], lr=0.1)

        def closure():
            optimizer.zero_grad()
            (loss := (weight @ alias.T - frozen[:5, :5]).square().sum()).backward()
            return loss.item()

        with torch.no_grad():
            losses = [optimizer.step(closure) for _ in range(3)]
        del optimizer.state[alias]
        losses += [optimizer.step(closure) for _ in range(3)]
        stale = weight.square().sum()
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
        return optimizer, losses

    (optimizer, losses), (reference, wanted) = train(OffloadAdamW), train(torch.optim.AdamW)
    assert losses == pytest.approx(wanted, rel=1e-5)
    assert_follows(optimizer, reference)
    assert optimizer.usage()["memory_bytes"] < 999 * 999 * 8 + 12 * MIB


def test_ctrl_c_waits_for_the_end_of_the_step(monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # may be to ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    ours, read = awkward(torch.float32), _flat.read
    optimizer, reference = OffloadAdamW(ours, **TIGHT), torch.optim.AdamW(in_f32(ours))
    run(reference, [0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_flat, "read", lambda *run: (signal.raise_signal(signal.SIGINT), read(*run)))
        run(optimizer, [0])
    assert_follows(optimizer, reference)


def test_a_host_of_many_cores_needs_no_larger_budget():
    run(optimizer := OffloadAdamW(awkward(torch.float32), memory="16MiB", threads=256), [0])
    assert optimizer.usage()["memory_bytes"] <= 16 << 20


def test_wrong_use_is_refused_by_name():
    weight = Parameter(torch.ones(3))
    for options, kind, words in [
        ({"memory": "plenty"}, UsageError, "plenty"),
        ({"lr": -1}, UsageError, "lr must not be negative"),
        ({"eps": float("nan")}, UsageError, "eps must be finite"),
        ({"betas": (0.9, 1)}, UsageError, "betas"),
        ({"amsgrad": True}, UnsupportedError, "amsgrad"),
        ({"memory": "1MiB"}, BudgetError, r"\dMiB would do"),
    ]:
        with pytest.raises(kind, match=words):
            run(OffloadAdamW([weight], **options), [0])
    with pytest.raises(BudgetError, match="kept in RAM"):
        run(OffloadAdamW(awkward(torch.float32), offload_dir="/dev/shm", **TIGHT), [0])
    with pytest.raises(UnsupportedError, match="float64"):
        run(OffloadAdamW([Parameter(torch.ones(3, dtype=torch.float64))]), [0])
    weight.grad = torch.ones(3).to_sparse()
    with pytest.raises(UnsupportedError, match="sparse"):
        OffloadAdamW([weight]).step()
    assert weight.tolist() == [1, 1, 1]

    run(optimizer := OffloadAdamW([weight]), [0])
    weight.data = torch.ones(4)
    with pytest.raises(UsageError, match="has changed"):
        run(optimizer, [0])
    del optimizer.state[weight]
    run(optimizer, [0])
    optimizer.close()
    with pytest.raises(UsageError, match="closed"):
        optimizer.step()


def test_a_wrong_state_dict_is_refused_and_changes_nothing():
    def state_of(kind, *lengths, **options):
        run(other := kind([Parameter(torch.ones(n)) for n in lengths], **options), [1])
        return other.state_dict()

    run(optimizer := OffloadAdamW([Parameter(torch.ones(n)) for n in (3, 4)]), [0])
    before = optimizer.state_dict()
    for wrong, kind, words in [
        (before | {"overspill": {"version": 2}}, InputError, "version 2"),
        (state_of(OffloadAdamW, 3), InputError, r"\[1\] parameters"),
        (state_of(OffloadAdamW, 3, 5), InputError, r"parameter 1 .* \[4\], not \[5\]"),
        (state_of(torch.optim.SGD, 3, 4), InputError, "not AdamW's"),
        (state_of(torch.optim.AdamW, 3, 4, amsgrad=True), UnsupportedError, "amsgrad"),
        (state_of(torch.optim.Adam, 3, 4, weight_decay=0.1), UnsupportedError, "decoupled"),
    ]:
        with pytest.raises(kind, match=words):
            optimizer.load_state_dict(wrong)
    assert_equal(optimizer.state_dict()["state"], before["state"])


def status(field):
    return int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_added_by(work):
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return (status("VmHWM") - before) * 1024


def save_in_turns(optimizer, path):
    """The thread that unmaps a snapshot's pages wakes after each write, and not by the clock."""
    others, turns, nap = threading.enumerate(), threading.Barrier(2), time.sleep

    def sleep(seconds):
        if threading.current_thread() in others or turns.broken:
            return nap(seconds)
        with contextlib.suppress(threading.BrokenBarrierError):
            turns.wait()  # it has had its turn
            turns.wait()  # it gets the next

    class File(io.FileIO):
        def write(self, data):
            written = super().write(data)
            turns.wait()
            turns.wait()
            return written

    with mock.patch.object(_mapped, "time", mock.Mock(sleep=sleep)), File(path, "w") as file:
        try:
            state = optimizer.state_dict()
            turns.wait()
            torch.save(state, file)
        finally:
            turns.abort()


@pytest.mark.memory
def test_stepping_saving_and_resuming_never_hold_the_state(folder):
    def resume(memory):
        optimizer = OffloadAdamW([weight], memory=memory)
        optimizer.load_state_dict(load_mapped(folder / "saved"))
        return optimizer

    run(OffloadAdamW(awkward(torch.bfloat16), **TIGHT), [0])  # loads PyTorch's code
    weight = Parameter(torch.ones(32 * MIB, dtype=torch.bfloat16))  # with 384 MiB of state
    weight.grad = torch.ones_like(weight)
    optimizer = OffloadAdamW([weight], memory="16MiB")
    assert peak_added_by(lambda: [optimizer.step() for _ in range(2)]) < 16 * MIB
    # PyTorch reads one tensor of 128 MiB at a time.
    assert peak_added_by(lambda: save_in_turns(optimizer, folder / "saved")) < (128 + 24) * MIB
    assert peak_added_by(lambda: resume("16MiB")) < (16 + 24) * MIB


@pytest.mark.memory
def test_closing_or_dropping_it_gives_everything_back():
    def held():
        return status("Threads"), len(os.listdir("/proc/self/fd"))

    weight = Parameter(torch.ones(2 * MIB))
    weight.grad = torch.ones_like(weight)
    OffloadAdamW([weight]).step()
    gc.collect()
    before, kibibytes, kept = held(), status("VmRSS"), []
    for i in range(10):
        (optimizer := OffloadAdamW([weight], memory="12MiB", threads=3)).step()
        optimizer.state_dict()
        if i % 2:
            optimizer.close()
            kept.append(optimizer)
    while held()[0] > before[0]:  # a snapshot's watcher ends when it next wakes
        time.sleep(0.01)
    assert all(now <= then for now, then in zip(held(), before, strict=True))
    assert status("VmRSS") - kibibytes < 8 * 1024


def test_the_example_trains_and_resumes(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(folder / "checkpoint")])
    runpy.run_path(str(ROOT / "examples/offload_adamw.py"))
    losses = [float(loss) for loss in re.findall(r"loss (.*)", capsys.readouterr().out)]
    assert len(losses) == 6
    assert losses == sorted(set(losses), reverse=True)


# ---- Ranks ----


def test_ranks_share_the_state_and_resume_on_another_count(folder, monkeypatch):
    exits, linger = multiprocessing.get_context("fork").Semaphore(0), _ranks.Ranks.linger

    def tell_of_exit(ranks):
        if ranks.rank:
            exits.release()
        linger(ranks)

    monkeypatch.setattr(_ranks.Ranks, "linger", tell_of_exit)

    def train(steps, source, target):
        model = torch.nn.ParameterList(awkward(torch.bfloat16))
        optimizer = OffloadAdamW(model.parameters(), lr=1e-2, **TIGHT)
        if source:
            loaded = load_mapped(folder / source)
            optimizer.load_state_dict(loaded["optimizer"])
            model.load_state_dict(loaded["model"])
        run(optimizer, steps)
        if dist.is_initialized():
            rank, size = dist.get_rank(), dist.get_world_size()
            optimizer.load_state_dict(own := optimizer.state_dict())  # as accelerate does
            held = sum(each["exp_avg"].numel() for each in own["state"].values())
            total = sum(each.numel() for each in model)
            assert held == pytest.approx(total / size if rank else total, abs=1)
            torch.save(own, folder / f"share{rank}")
            torch.save(model.state_dict(), folder / f"weights{rank}")
            dist.destroy_process_group()
            if rank:
                return
            for _ in range(1, size):  # the others are done, and wait only for this
                exits.acquire()
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(saved, folder / target)

    train(range(9), None, "alone")
    train(range(3), None, "1")
    on_ranks(2, lambda: train(range(3, 6), "1", "2"))
    on_ranks(3, lambda: train(range(6, 9), "2", "3"))
    alone, shared = load_mapped(folder / "alone"), load_mapped(folder / "3")
    assert_equal(shared["optimizer"]["state"], alone["optimizer"]["state"])
    for rank in range(3):
        assert_equal(load_mapped(folder / f"weights{rank}"), alone["model"])
    with pytest.raises(InputError, match="only one rank's share"):
        OffloadAdamW(awkward(torch.bfloat16)).load_state_dict(load_mapped(folder / "share1"))


def test_ranks_that_differ_or_fail_say_so_together():
    def work():
        rank = dist.get_rank()
        with pytest.raises(UsageError, match="differ in their weights"):
            run(OffloadAdamW([Parameter(drawn(9, rank))]), [0])
        with pytest.raises(UsageError, match="differ in their parameters' shapes"):
            run(OffloadAdamW([Parameter(torch.ones(9 + rank))]), [0])
        with pytest.raises(UsageError, match="which parameters have gradients"):
            run(OffloadAdamW([Parameter(torch.ones(9))]), [3 * rank])
        with pytest.raises(BudgetError if rank else ResourceError, match=r"would do|on rank 1"):
            run(OffloadAdamW([Parameter(torch.ones(9))], memory=1 if rank else "9MiB"), [0])

        ours = [Parameter(drawn(9, rank))]
        apart, reference = OffloadAdamW(ours, shard=False), torch.optim.AdamW(in_f32(ours))
        run(apart, range(2))
        run(reference, range(2))
        assert_follows(apart, reference)

        descriptors = len(os.listdir("/proc/self/fd"))
        with OffloadAdamW([Parameter(torch.ones(MIB))], memory="4MiB", threads=1) as optimizer:
            run(optimizer, [0])
            assert optimizer.usage()["disk_bytes"] == 8 * MIB // 2
        assert len(os.listdir("/proc/self/fd")) <= descriptors

    on_ranks(2, work)


# ---- Frameworks ----

ROWS = models.rows([12] * 80)


def with_trainer(kind, output, resume, mapped):
    arguments = transformers.TrainingArguments(
        output,
        use_cpu=True,
        ddp_backend="gloo" if dist.is_initialized() else None,
        max_steps=20,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        warmup_steps=3,
        weight_decay=0.1,
        save_steps=10,
        report_to=[],
        disable_tqdm=True,
    )
    options = {"lr": 1e-3} | ({"memory": "4MiB"} if kind is OffloadAdamW else {})
    trainer = (MappedTrainer if mapped else transformers.Trainer)(
        models.load(models.folder("llama")),
        arguments,
        data_collator=recipes.pad,
        train_dataset=ROWS,
        optimizer_cls_and_kwargs=(kind, options),
    )
    trainer.train(resume and str(resume / "checkpoint-10"))
    assert trainer.state.global_step == 20
    return trainer.model


def small_trainer(kind, output, optimizer=None, **changes):
    settings = {"learning_rate": 3e-4, "adam_beta1": 0.5, "adam_beta2": 0.8, "adam_epsilon": 1e-4}
    settings |= {"weight_decay": 5.0, "max_steps": 4, "save_strategy": "no"} | changes
    return kind(
        models.load(models.folder("llama")),
        transformers.TrainingArguments(output, use_cpu=True, disable_tqdm=True, **settings),
        data_collator=recipes.pad,
        train_dataset=ROWS,
        optimizer_cls_and_kwargs=optimizer,
    )


@pytest.mark.parametrize(
    ("optimizer", "changes"),
    [
        ((OffloadAdamW, TIGHT), {}),
        ((OffloadAdamW, TIGHT | {"lr": 3e-4}), {"learning_rate": 1.0}),
        ((OffloadAdamW, TIGHT | {"betas": (0.5, 0.8)}), {"adam_beta1": 0.99}),
    ],
)
def test_trainer_takes_its_arguments_unless_the_options_have_them(folder, optimizer, changes):
    theirs = small_trainer(transformers.Trainer, folder)
    ours = small_trainer(MappedTrainer, folder, optimizer, **changes)
    theirs.train()
    ours.train()
    assert isinstance(ours.optimizer.optimizer, OffloadAdamW)
    start = models.load(models.folder("llama")).parameters()
    for first, our, their in zip(
        start, ours.model.parameters(), theirs.model.parameters(), strict=True
    ):
        assert (our - their).norm() < 1e-3 * (their - first).norm()


def test_trainer_refuses_a_weight_decay_that_it_would_drop(folder):
    with pytest.raises(UsageError, match="TrainingArguments"):
        small_trainer(MappedTrainer, folder, (OffloadAdamW, {"weight_decay": 0.1})).train()


class Lit(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.model = kind, models.load(models.folder("llama")).train()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        optimizer = self.kind(self.parameters(), lr=1e-3, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 25)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def with_lightning(kind, output, resume, mapped):
    size = dist.get_world_size() if dist.is_initialized() else 1
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=size,
        strategy="ddp" if size > 1 else "auto",
        max_epochs=2,
        gradient_clip_val=1.0,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(output, "{epoch}", save_top_k=-1),
        plugins=MappedCheckpointIO() if mapped else None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    rows = torch.utils.data.DataLoader(ROWS[: 20 * size], 2, collate_fn=recipes.pad)
    trainer.fit(module := Lit(kind), rows, ckpt_path=resume and resume / "epoch=0.ckpt")
    assert trainer.global_step == 20
    return module.model


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("framework", [with_trainer, with_lightning])
def test_twenty_steps_in_a_framework_with_a_resume_in_the_middle(folder, framework, ranks):
    def train(kind, name, resume=None, mapped=False):
        return recipes.weights_of(framework(kind, folder / name, resume, mapped))

    def work():
        theirs = train(torch.optim.AdamW, "theirs")
        ours = train(OffloadAdamW, "ours", mapped=ranks > 1)
        for name, value in start.items():  # against how far training moved each tensor
            assert (ours[name] - theirs[name]).norm() < 1e-4 * (theirs[name] - value).norm(), name
        resume = functools.partial(train, OffloadAdamW, resume=folder / "ours")
        assert_equal(resume("resumed"), ours)
        assert_equal(resume("mapped", mapped=True), ours)

    start = recipes.weights_of(models.load(models.folder("llama")))
    on_ranks(ranks, work)
