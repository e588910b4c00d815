"""Evaluates a model with Trainer in 512 MiB, under the DeepSpeed configuration of its training.

python offload_evaluation.py MODEL TEXT_FILE
"""

import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from overspill.torch import from_pretrained
from overspill.torch.trainer import Trainer, TrainingArguments

CONFIG = {
    "train_micro_batch_size_per_gpu": "auto",
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},  # an evaluation builds none
    "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}},
}

name, lines = sys.argv[1], Path(sys.argv[2]).read_text().splitlines()
encoded = AutoTokenizer.from_pretrained(name)(lines, truncation=True, max_length=512)
rows = [{"input_ids": ids, "labels": ids} for ids in encoded["input_ids"] if len(ids) > 1]

with tempfile.TemporaryDirectory() as output:
    args = TrainingArguments(output, per_device_eval_batch_size=1, deepspeed=CONFIG)
    trainer = Trainer(from_pretrained(name, memory="512MiB"), args, eval_dataset=rows)
    print(f"loss {trainer.evaluate()['eval_loss']:.4f}")
