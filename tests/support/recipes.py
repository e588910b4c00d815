"""What the comparisons with DeepSpeed and with Trainer share: runs, and how close they must be."""

import dataclasses
import json
import subprocess

import models
import parity
import pytest
import torch
import transformers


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


class RatesUsed(transformers.TrainerCallback):
    """Under DeepSpeed, Trainer's own log has the rate of the next step."""

    def __init__(self):
        self.rates = []

    def on_step_begin(self, args, state, control, optimizer, **kwargs):
        self.rates.append(optimizer.param_groups[0]["lr"])


def run_trainer(model, rows, folder, **flags):
    arguments = transformers.TrainingArguments(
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
    trainer = transformers.Trainer(model, arguments, data_collator=pad, train_dataset=rows)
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
    words = [str(word) for flag in flags.items() for word in flag]
    line = [build / "tests/drive_recipe", str(rows), "".join(map(str, overflows)), *words]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    recipe, *steps = map(json.loads, done.stdout.splitlines())
    return recipe, steps
