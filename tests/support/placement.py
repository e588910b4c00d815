"""One job under several budgets, which must give the same bits."""

import json

import models
import parity

AMPLE = 2 << 30
PROMPTS = models.rows([3, 70, 1, 130, 18])
ROWS = parity.mask_prompts(models.rows([90, 7, 33, 65, 2, 120, 41, 18]))
RECIPE = {
    "max_steps": 3,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-3,
    "weight_decay": 0.1,
    "save_dtype": "f32",
}


class Job:
    """One command on one model, to be run under several budgets."""

    def __init__(self, overspill, scratch, command, folder, rows=None, **flags):
        self.overspill, self.scratch, self.command, self.runs = overspill, scratch, command, 0
        rows = rows or (PROMPTS if command == "generate" else ROWS)
        path = models.write_rows(scratch / "rows.jsonl", rows)
        self.arguments = (command, folder, "--input" if command == "generate" else "--data", path)
        generation = {"max_new_tokens": 6, "ignore_eos": True}
        self.flags = {"generate": generation, "train": RECIPE, "eval": {}}[command] | flags

    def run(self, **flags):
        self.runs += 1
        self.output = self.scratch / f"out{self.runs}"
        if self.command == "train":
            flags["output_dir"] = self.output
        report = self.scratch / f"report{self.runs}.json"
        result = self.overspill(*self.arguments, report=report, **self.flags | flags)
        self.report = json.loads(report.read_text()) if result.returncode == 0 else None
        return result

    def minimum(self, threads):
        self.run(dry_run=True, threads=threads)
        return self.report["minimum_memory_bytes"]

    def bits(self, **flags):
        result = self.run(**flags)
        if self.command != "train":
            return result.rows
        log = [(step["loss"], step["grad_norm"]) for step in parity.read_log(self.output)]
        weights = parity.read_weights(self.output)
        return log, {name: hash(tensor.numpy().tobytes()) for name, tensor in weights.items()}

    def assert_same_bits(self, extras):
        """`extras` are pairs of threads, and bytes above the smallest budget."""
        expected = self.bits(memory=AMPLE, threads=2)
        reports = [self.report]
        for threads, extra in extras:
            ours = self.bits(memory=self.minimum(threads) + extra, threads=threads)
            assert ours == expected, f"{threads} threads, {extra} bytes above the minimum"
            reports.append(self.report)
        return reports
