"""What the comparisons with DeepSpeed and with Trainer share: runs, and how close they must be."""

import argparse
import dataclasses
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import models
import parity
import pytest
import torch
import transformers
from command import ROOT, run


@dataclasses.dataclass
class Run:
    log: list  # a row a step, with loss, grad_norm and learning_rate
    weights: dict


def weights_of(model):
    return {name: value.detach().float().clone() for name, value in model.named_parameters()}


def pad(rows):
    def stack(lists, filler):
        tensors = [torch.tensor(values) for values in lists]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)

    labels = stack([row.get("labels", row["input_ids"]) for row in rows], -100)
    return {"input_ids": stack([row["input_ids"] for row in rows], 0), "labels": labels}


def run_overspill(overspill, model, rows, folder, **flags):
    data = models.write_rows(folder / "rows.jsonl", rows)
    output = folder / "ours"
    flags = {"no_shuffle": True, "threads": 1, "save_dtype": "f32"} | flags
    overspill("train", model, data=data, output_dir=output, **flags)
    return Run(parity.read_log(output), weights_of(models.load(output)))


def run_engine(deepspeed, read_weights, model, rows, config, steps, **budget):
    """The loop of DeepSpeed's tutorial, with DeepSpeed or with overspill.torch."""
    model = models.load(model).train()
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=list(model.parameters()), config=config, **budget
    )
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    own = rows[rank::ranks]
    batches = iter(
        torch.utils.data.BatchSampler(own, engine.train_micro_batch_size_per_gpu(), True)
    )
    log = []
    for _ in range(steps):
        rate, losses = engine.get_lr()[0], []
        for _ in range(engine.gradient_accumulation_steps()):
            loss = engine(**pad(next(batches))).loss
            losses.append(loss.item())
            engine.backward(loss)
            engine.step()
        mean = torch.tensor(sum(losses) / len(losses) / ranks, dtype=torch.float64)
        torch.distributed.all_reduce(mean)
        log.append({"learning_rate": rate, "loss": mean.item()})
        if (norm := engine.get_global_grad_norm()) is not None:
            log[-1]["grad_norm"] = float(norm)
    return Run(log, read_weights(model))


def run_engine_with_own_parts(deepspeed, read_weights, model, rows, config, scheduled, **budget):
    """A script with its own arguments, optimizer and perhaps scheduler, and the engine's loader."""
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    model = models.load(model).train()
    groups = [[p for p in model.parameters() if p.dim() == dims] for dims in (1, 2)]
    own = torch.optim.AdamW([{"params": groups[0], "lr": 4e-3}, {"params": groups[1]}], lr=2e-3)
    engine, optimizer, loader, scheduler = deepspeed.initialize(
        parser.parse_args(["--deepspeed", "--deepspeed_config", str(config)]),
        model,
        own,
        training_data=torch.utils.data.Subset(rows, range(len(rows))),
        lr_scheduler=torch.optim.lr_scheduler.StepLR(own, 2, 0.5) if scheduled else None,
        collate_fn=pad,
        **budget,
    )
    log = []
    for batch in loader:
        share = engine.backward(engine(**batch).loss)
        last, rate = engine.is_gradient_accumulation_boundary(), optimizer.param_groups[1]["lr"]
        engine.step()
        counts = [engine.global_steps, engine.global_samples, engine.micro_steps, len(loader)]
        facts = [last, engine.was_step_applied(), *counts, engine.train_batch_size()]
        rates = [*engine.get_lr(), *scheduler.get_last_lr()]
        log.append({"loss": share.item(), "learning_rate": rate, "facts": facts + rates})
    return Run(log, read_weights(model))


def ask_deepspeed(jobs, folder, ranks=1):
    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    script = ROOT / "tests/support/deepspeed_reference.py"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # for ninja
    settings = {"DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    line = [sys.executable, script, folder / "jobs", folder / "results"]
    processes = [
        subprocess.Popen([*line, str(rank), str(ranks)], env=os.environ | settings | {"PATH": path})
        for rank in range(ranks)
    ]
    assert [process.wait() for process in processes] == [0] * ranks
    return pickle.loads((folder / "results").read_bytes())


class RatesUsed(transformers.TrainerCallback):
    """Under DeepSpeed, Trainer's own log has the rate of the next step."""

    def __init__(self):
        self.rates = []

    def on_step_begin(self, args, state, control, optimizer, **kwargs):
        self.rates.append(optimizer.param_groups[0]["lr"])


def run_trainer(model, rows, folder, library=transformers, **flags):
    arguments = library.TrainingArguments(
        folder / "trainer",
        use_cpu=True,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **flags,
    )
    model = models.load(model)
    # GPT-2's class names no loss, and Trainer then counts each row's first token as a target.
    model.loss_type = "ForCausalLM"
    trainer = library.Trainer(model, arguments, data_collator=pad, train_dataset=rows)
    trainer.add_callback(used := RatesUsed())
    trainer.train()
    rows = [row for row in trainer.state.log_history if "loss" in row]
    log = [row | {"learning_rate": rate} for row, rate in zip(rows, used.rates, strict=True)]
    return Run(log, weights_of(model))


def assert_same_run(ours, theirs, model):
    for key, tolerance in [("learning_rate", 1e-9), ("loss", 1e-4), ("grad_norm", 1e-3)]:
        pairs = zip(ours.log, theirs.log, strict=True)
        for our_row, their_row in (pair for pair in pairs if key in pair[1]):
            assert our_row[key] == pytest.approx(their_row[key], rel=tolerance), our_row
    # Measured against how far training moved each tensor, which is far less than its size.
    for name, start in weights_of(models.load(model)).items():
        moved = (theirs.weights[name] - start).norm()
        assert (ours.weights[name] - theirs.weights[name]).norm() < 1e-3 * moved, name


def follow(build, overflows, rows=0, **flags):
    """The recipe that the flags give, and the learning rate and loss scale of each step."""
    words = [word for flag in flags.items() for word in flag]
    printed = run(build / "tests/drive_recipe", rows, "".join(map(str, overflows)), *words)
    recipe, *steps = map(json.loads, printed.splitlines())
    return recipe, steps
