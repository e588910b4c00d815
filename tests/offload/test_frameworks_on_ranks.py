"""The engine, Trainer and OffloadStrategy on ranks that have torchrun's variables."""

import os
import runpy
import sys

import models
import pytest
import recipes
import torch
import torch.distributed as dist
import transformers
from command import ROOT
from forked import on_ranks
from frameworks import BUDGET, ROWS, assert_moved_alike, fit, trainer_for
from offloading import MIB, assert_equal, load, saved, weights_of

import overspill.torch as deepspeed
from overspill.torch import OffloadAdamW, gather, usage
from overspill.torch import trainer as ours
from overspill.torch.lightning import OffloadStrategy

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
CONFIG = {
    "train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "optimizer": {"type": "AdamW", "params": {"eps": 1e-5}},
}


def run_engine(steps, source=None, target=None):
    engine, *_ = deepspeed.initialize(model=load("llama", BUDGET), config=CONFIG)
    client_state = source and engine.load_checkpoint(source)[1]
    for start in range(4 * engine.global_steps, 4 * steps, 2):
        rows = ROWS[start : start + 2][engine.global_rank :: engine.world_size]
        engine.backward(engine(**recipes.pad(rows)).loss)
        engine.step()
    if target:
        engine.save_checkpoint(target, client_state={"rank": engine.global_rank})
    return engine, client_state


def check_engine(folder, wanted):
    run_engine(1, target=folder / "engine")
    engine, client_state = run_engine(2, folder / "engine")
    assert client_state == {"rank": dist.get_rank()}
    assert_moved_alike(engine.module, wanted, load("llama"))
    with pytest.raises(OSError, match="rank 0 has failed" if dist.get_rank() else "Not a dir"):
        engine.save_checkpoint(folder / "engine/latest/within")


def check_edits():
    torch.manual_seed(rank := dist.get_rank())
    with deepspeed.zero.Init(**BUDGET):
        layer = torch.nn.Linear(300, 300)
    torch.manual_seed(0)
    assert_equal(gather(layer.weight), torch.nn.Linear(300, 300).weight)
    with deepspeed.zero.GatheredParameters(layer.weight, modifier_rank=0):
        if not rank:
            layer.weight.data.fill_(5)
    with deepspeed.zero.GatheredParameters([layer.bias], modifier_rank=1):
        layer.bias.data.fill_(rank + 6)
    assert [gather(each).unique().item() for each in layer.parameters()] == [5, 7]


def check_trainer(folder, wanted, loss):
    def trained(output, resume=None):
        file = {"gradient_clipping": "auto", "train_batch_size": 4}
        trainer = trainer_for(ours, load("llama"), folder / output, BUDGET, deepspeed=file)
        trainer.train(resume)
        return trainer

    first = trained("first")
    assert first.model_wrapped is first.model
    assert_moved_alike(first.model, wanted, load("llama"))
    assert first.evaluate()["eval_loss"] == pytest.approx(loss, rel=1e-5)
    second = trained("second", str(folder / "first/checkpoint-2"))
    assert_equal(weights_of(second.model), weights_of(first.model))
    assert_equal(weights_of(models.load(folder / "first/checkpoint-4")), weights_of(first.model))


def check_lightning(folder):
    stock, wanted = fit("ddp", folder / "ddp", "plain")
    first, found = fit(OffloadStrategy(), folder / "fitted", "offloaded")
    assert_moved_alike(first.model.model, stock.lightning_module.model, load("llama"))
    assert found == pytest.approx(wanted, rel=1e-5)
    resume = folder / "fitted/epoch=0.ckpt"
    second, _ = fit(OffloadStrategy(**BUDGET), folder / "resumed", "late", resume)
    assert_equal(weights_of(second.model), weights_of(first.model))


def test_two_ranks_train_as_one_does_and_resume(folder):
    def work():
        check_engine(folder, alone)
        check_edits()
        check_trainer(folder, stock.model, loss)
        check_lightning(folder)

    alone = weights_of(run_engine(2)[0].module)
    dist.destroy_process_group()
    (stock := trainer_for(transformers, load("llama"), folder, save_strategy="no")).train()
    loss = stock.evaluate()["eval_loss"]
    on_ranks(2, work)
    assert_moved_alike(run_engine(2, folder / "engine")[0].module, alone, load("llama"))


class Deep(torch.nn.Sequential):
    """Like transformers' models, it gives all weights new values once it is built."""

    def __init__(self):
        super().__init__(*(torch.nn.Linear(384, 384) for _ in range(48)))
        self[-1].weight = self[0].weight
        self.register_buffer("noise", torch.randn(5))
        for each in self:
            torch.nn.init.trunc_normal_(each.weight)
            each.bias.data.mul_(2)


def test_ranks_divide_weights_as_they_are_built_cast_and_loaded(folder, monkeypatch):
    def note_disk(*_):
        on_disk.append(usage(first[0])["disk_bytes"] if first else 0)

    def work():
        with deepspeed.zero.Init(memory="6MiB", threads=1):
            first.append(torch.nn.Linear(1, 1))
            torch.manual_seed(dist.get_rank())
            model = Deep()
            note_disk()
            with deepspeed.zero.GatheredParameters(model.parameters(), modifier_rank=0):
                for each in () if dist.get_rank() else list(model)[1:4]:
                    each.weight.data.neg_()
        assert_equal(weights_of(model), dict(wanted.state_dict()))

        engine, *_ = deepspeed.initialize(model=model, config={"train_batch_size": 3})
        engine.save_checkpoint(folder / "saved")
        model.register_load_state_dict_post_hook(note_disk)
        engine.load_checkpoint(folder / "saved")
        assert_equal(weights_of(model), dict(wanted.state_dict()))
        assert max(on_disk) < 13 * MIB, on_disk  # a third of 27 MiB, and the few latest weights

        halved = {"train_batch_size": 3, "bf16": {"enabled": True}}
        deepspeed.initialize(model=model, config=halved)
        assert_equal(gather(model[9].weight), wanted[9].weight.bfloat16())

    monkeypatch.setattr(deepspeed._fetching, "PIECE_BYTES", MIB)
    first, on_disk = [], []
    torch.manual_seed(0)
    for each in list(wanted := Deep())[1:4]:
        each.weight.data.neg_()
    on_ranks(3, work)


def test_the_t5_example_on_four_ranks(folder, monkeypatch):
    def work():
        trainer = runpy.run_path(str(ROOT / "examples/offload_t5_lightning.py"))["trainer"]
        assert trainer.world_size == 4 and isinstance(trainer.optimizers[0], OffloadAdamW)
        torch.save(weights_of(trainer.model), folder / f"rank{trainer.global_rank}")

    monkeypatch.setattr(sys, "argv", ["", str(saved("t5")), str(folder)])
    on_ranks(4, work)
    (name,) = os.listdir(folder / "checkpoints")
    weights = torch.load(folder / "checkpoints" / name)["state_dict"]
    assert weights["t5.encoder.block.1.layer.1.up.weight"].count_nonzero()
    for rank in range(4):
        assert_equal(torch.load(folder / f"rank{rank}"), dict(weights))
