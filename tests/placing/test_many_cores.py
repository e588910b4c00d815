"""The pool gets enough work for many cores, as the replay of bench/ counts it."""

import json
import os
import subprocess

import models
import pytest
from command import BUILD

pytestmark = pytest.mark.skipif(
    len(os.sched_getaffinity(0)) < 2, reason="the replay times a barrier on two cores"
)


def test_a_decoded_token_has_few_barriers_and_a_task_for_every_core(tmp_path):
    """Each MLP weight has several tiles, none of which has rows enough for 64 cores."""
    sizes = {"hidden_size": 1024, "intermediate_size": 12288, "num_attention_heads": 64}
    sizes |= {"num_key_value_heads": 8, "head_dim": 16, "vocab_size": 2048}
    folder = models.folder("llama", "bf16", num_hidden_layers=1, **sizes)
    prompts = models.write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5, 6, 7]}])
    times = tmp_path / "passes.jsonl"
    words = ["generate", folder, "--input", prompts, "--max-new-tokens=3", "--ignore-eos"]
    words += ["--draft=none", "--threads=64", "--memory=1GiB"]
    settings = os.environ | {"PASS_TIMES": str(times), "REPLAY": "1"}
    subprocess.run([BUILD / "timed_overspill", *words], env=settings, check=True)
    last = json.loads(times.read_text().splitlines()[-1])
    # Queries with keys and values, attention, its output, gate with up, down, and the head.
    assert last["job_count"] == 6
    assert last["task_count"] >= 64 * last["job_count"]
