"""Trainer, TRL and Lightning with a model under a budget, against themselves without one."""

import gc
import json
import os
import runpy
import signal
import sys
import weakref

import datasets
import models
import peft
import pytest
import recipes
import torch
import transformers
import trl
from command import ROOT
from frameworks import ROWS, assert_moved_alike, fit, trainer_for
from offloading import MIB, assert_equal, load, saved, weights_of
from safetensors.torch import load_file

from overspill import InputError, UsageError
from overspill.torch import OffloadAdamW, from_pretrained, is_offloaded, usage
from overspill.torch import trainer as ours
from overspill.torch.lightning import OffloadStrategy

SMALL = {"memory": "8MiB", "threads": 1}
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Plain(torch.nn.Module):
    """It is no transformers model, has tied weights, and is larger than half of the budget."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = torch.nn.Embedding(1000, 128), torch.nn.Linear(128, 1000)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(3)))
        self.unused = torch.nn.ParameterList(torch.randn(128, 1024) for _ in range(8))
        self.head.weight = self.table.weight

    def forward(self, input_ids, labels):
        logits = self.head(self.layers(self.table(input_ids)))
        return {"loss": torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])}


def with_lora(budget):
    torch.manual_seed(0)
    return peft.get_peft_model(load("llama", budget), peft.LoraConfig(init_lora_weights="gaussian"))


BUILDERS = {
    "mixtral": lambda budget: load("mixtral", budget),  # its experts are saved under other names
    "plain": lambda budget: Plain(),
    "lora": with_lora,
}


@pytest.mark.parametrize("name", BUILDERS)
def test_trainer_trains_evaluates_predicts_and_resumes(folder, name):
    def trained(library, budget, output, resume=None, **flags):
        trainer = trainer_for(library, BUILDERS[name](budget), folder / output, budget, **flags)
        trainer.train(resume)
        return trainer

    stock = trained(transformers, None, "stock", save_strategy="no")
    first = trained(ours, SMALL, "first")
    assert isinstance(first.optimizer.optimizer, OffloadAdamW)
    assert usage(first.model)["peak_memory_bytes"] <= 8 * MIB
    assert_moved_alike(first.model, stock.model, BUILDERS[name](None))
    assert first.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)
    assert first.predict(ROWS[:2]).metrics["test_loss"] == pytest.approx(
        stock.predict(ROWS[:2]).metrics["test_loss"], rel=1e-5
    )
    second = trained(ours, SMALL, "second", str(folder / "first/checkpoint-2"))
    assert_equal(weights_of(second.model), weights_of(first.model))
    if name == "plain":
        assert_equal(
            load_file(folder / "first/checkpoint-4/model.safetensors"), weights_of(first.model)
        )
        with pytest.raises(InputError, match="not of this model"):
            trainer_for(ours, load("llama", SMALL), folder).train(
                str(folder / "first/checkpoint-2")
            )


def test_seq2seq_generates_with_a_model_that_model_init_builds(folder):
    def predicted(library, **budget):
        flags = {"predict_with_generate": True, "generation_max_length": 4, "disable_tqdm": True}
        args = library.Seq2SeqTrainingArguments(folder, use_cpu=True, **flags)
        trainer = library.Seq2SeqTrainer(
            args=args, model_init=lambda: load("t5"), data_collator=recipes.pad, **budget
        )
        assert all(map(is_offloaded, trainer.model.parameters())) == bool(budget)
        return trainer.predict(ROWS[:2]).predictions

    assert_equal(predicted(ours, **SMALL), predicted(transformers))


def test_the_best_checkpoint_is_kept_and_loaded(folder):
    scores = iter([3, 1, 2, 4])
    flags = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 2}
    flags |= {"metric_for_best_model": "score", "greater_is_better": False}
    trainer = trainer_for(
        ours, load("llama", SMALL), folder / "run", load_best_model_at_end=True, **flags
    )
    trainer.compute_metrics = lambda _: {"score": next(scores)}
    trainer.train()
    assert sorted(os.listdir(folder / "run")) == ["checkpoint-2", "checkpoint-4"]
    best = folder / "run/checkpoint-2"
    for each in (folder / "run").iterdir():
        state = json.loads((each / "trainer_state.json").read_text())
        assert (state["best_model_checkpoint"], state["best_global_step"]) == (str(best), 2)
    assert_equal(weights_of(trainer.model), weights_of(models.load(best)))


def test_ctrl_c_leaves_no_partial_checkpoint_and_a_file_resumes_its_scale(folder):
    fp16 = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 1}
    file = {"fp16": fp16, "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4}}}

    class Interrupted(ours.Trainer):
        def _save_rng_state(self, output_dir):
            super()._save_rng_state(output_dir)
            if self.state.global_step == 4:
                signal.raise_signal(signal.SIGINT)

    def make():
        return trainer_for(ours, load("llama"), folder / "run", deepspeed=file, save_total_limit=1)

    (first := make()).__class__ = Interrupted
    with pytest.raises(KeyboardInterrupt):
        first.train()
    assert os.listdir(folder / "run") == ["checkpoint-2"]
    (second := make()).train(resume_from_checkpoint=True)
    assert second.model.dtype == torch.float16 and second.accelerator.scaler.get_scale() == 2**11
    assert_equal(weights_of(second.model), weights_of(first.model))


def test_transformers_own_arguments_may_name_the_file(folder):
    file = {
        "zero_optimization": {"stage": 3},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.25}},
    }
    args = transformers.TrainingArguments(folder, use_cpu=True, deepspeed=file, max_steps=1)
    trainer = ours.Trainer(load("llama", SMALL), args, train_dataset=ROWS)
    assert trainer.create_optimizer().defaults["lr"] == 0.25 and not trainer.is_deepspeed_enabled
    args.learning_rate = 0.5
    with pytest.raises(UsageError, match=r"optimizer\.params\.lr is 0\.25"):
        ours.Trainer(load("llama", SMALL), args, train_dataset=ROWS)


def test_a_model_that_is_loaded_after_stage_3_arguments_stays_in_its_files(folder):
    def arguments(stage):
        file = {"zero_optimization": {"stage": stage}}
        return ours.TrainingArguments(folder, use_cpu=True, deepspeed=file, max_steps=1)

    def trained(args):
        model = transformers.AutoModelForCausalLM.from_pretrained(saved("mixtral"))
        model.model.norm.weight.data.fill_(2)
        was_offloaded = all(map(is_offloaded, model.parameters()))
        trainer = ours.Trainer(model, args, recipes.pad, ROWS, **SMALL)
        assert usage(model)["budget_bytes"] == 8 * MIB
        assert not was_offloaded or usage(model)["disk_written_bytes"] == 0
        trainer.train()
        return was_offloaded, weights_of(model)

    (early, found), (late, wanted) = trained(args := arguments(3)), trained(arguments(2))
    assert early and not late
    assert_equal(found, wanted)
    args = arguments(3)
    assert usage(load("llama", {"memory": "9MiB"}))["budget_bytes"] == 9 * MIB
    model = transformers.AutoModelForCausalLM.from_pretrained(saved("llama"))
    provisional = weakref.ref(model.lm_head.weight._stored.heap)
    ours.Trainer(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])), args)
    gc.collect()
    assert provisional() is None
    assert not any(map(is_offloaded, load("llama").parameters()))


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    path = models.with_byte_tokens(tmp_path_factory.mktemp("talker") / "model")
    (path / "tokenizer_config.json").write_text('{"eos_token": "#", "pad_token": "#"}')
    return str(path)


def lengths(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


TRL = {
    "SFT": ({"text": "a few words"}, {}, {}),
    "DPO": ({"prompt": "1 + 1 =", "chosen": " 2", "rejected": " 11"}, {}, {}),
    "GRPO": (
        {"prompt": "1 + 1 ="},
        {"num_generations": 2, "max_completion_length": 4, "beta": 0.1},
        {"reward_funcs": lengths},
    ),
}


@pytest.mark.parametrize("name", TRL)
def test_trl_has_policy_and_reference_in_one_budget(folder, talker, name):
    def trained(bases, **budget):
        row, flags, more = TRL[name]
        flags = flags | {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
        flags |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
        trainer = type("Mine", (*bases, getattr(trl, name + "Trainer")), {})(
            talker,
            args=getattr(trl, name + "Config")(folder, adam_epsilon=1e-5, **flags),
            train_dataset=datasets.Dataset.from_list([row] * 4),
            **more | budget,
        )
        trainer.train()
        return trainer

    stock, offloaded = trained([]), trained([ours.OffloadMixin], **SMALL)
    assert_moved_alike(offloaded.model, stock.model, models.load(talker))
    both = torch.nn.ModuleList([offloaded.model, getattr(offloaded, "ref_model", None)])
    assert (both[1] is None) == (name == "SFT") and all(map(is_offloaded, both.parameters()))
    assert usage(both)["budget_bytes"] == 8 * MIB  # which would refuse two budgets


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", ["", *map(str, arguments)])
    return runpy.run_path(str(ROOT / "examples" / name))


def test_the_evaluation_example(folder, talker, monkeypatch, capsys):
    (folder / "text").write_text("a first line\n\nand another\n")
    names = run_example(monkeypatch, "offload_evaluation.py", talker, folder / "text")
    rows = [torch.tensor([row["input_ids"]]) for row in names["rows"]]
    loss = sum(models.load(talker)(ids, labels=ids).loss.item() for ids in rows) / 2
    assert capsys.readouterr().out.endswith(f"loss {loss:.4f}\n")
    assert names["trainer"].optimizer is None


def test_the_dpo_example(folder, talker, monkeypatch):
    trainer = run_example(monkeypatch, "offload_dpo.py", talker, folder / "tuned")["trainer"]
    tuned = weights_of(from_pretrained(folder / "tuned"))
    assert_equal(tuned, weights_of(trainer.model))
    assert not torch.equal(tuned["lm_head.weight"], trainer.ref_model.lm_head.weight)


@pytest.mark.parametrize("built", ["offloaded", "plain", "late"])
def test_lightning_fits_validates_and_resumes(folder, built):
    def strategy():
        return OffloadStrategy(**{} if built == "offloaded" else SMALL)

    stock, wanted = fit("auto", folder / "stock", "plain")
    first, found = fit(strategy(), folder / "first", built)
    assert isinstance(first.optimizers[0], OffloadAdamW)
    assert found == pytest.approx(wanted, rel=1e-5)
    assert usage(first.model)["budget_bytes"] == 8 * MIB
    assert_moved_alike(first.model.model, stock.model.model, load("llama"))
    second, _ = fit(strategy(), folder / "second", built, folder / "first/epoch=0.ckpt")
    assert_equal(weights_of(second.model), weights_of(first.model))
    assert_equal(torch.load(folder / "first/epoch=1.ckpt")["state_dict"], weights_of(first.model))
    assert not torch.distributed.is_initialized() and "LOCAL_RANK" not in os.environ
