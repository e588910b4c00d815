"""Counts a chat model's exact answers to a test file: score_answers.py MODEL ROWS RESULTS

Each row's `messages` end in the right answer, which the model is not shown. If the script is
stopped, running it again goes on where it was.
"""

import json
import sys
from pathlib import Path

import overspill

model, rows, results = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])

with overspill.init_inference(model, memory="256MiB") as engine:
    engine.generate_file(rows, results, resume=True, max_new_tokens=64, temperature=0)

with results.open(encoding="utf-8") as lines:
    marks = [
        row["generated_text"].strip() == row["messages"][-1]["content"].strip()
        for row in map(json.loads, lines)
    ]
print(f"{sum(marks)} of {len(marks)} answers are right")
