"""A whole fine-tuning run, and a sample of the result: fine_tune.py MODEL OUTPUT_DIR"""

import json
import sys
from pathlib import Path

import overspill

model, output_dir = sys.argv[1:]
lines = Path(__file__).with_name("rows.jsonl").read_text().splitlines()
rows = [json.loads(line) for line in lines]  # any iterable will do, such as a datasets.Dataset

with overspill.initialize(model, memory="256MiB", learning_rate=2e-4, resume=True) as engine:
    steps = engine.fit(rows[4:], output_dir, eval_rows=rows[:4])
print(f"loss: {steps[0].loss:.3f} to {steps[-1].loss:.3f}")

with overspill.init_inference(output_dir, memory="128MiB") as engine:
    for text in engine.stream("Keeper's log, day 25:", max_new_tokens=32):
        print(text, end="", flush=True)
    print()
