"""eval --output: each row with its own loss, against transformers."""

import json

import models
import parity
import pytest
import torch
from command import json_lines

ROWS = parity.mask_prompts(models.rows([9, 30, 2, 17, 5, 24, 11]))
ROWS[2]["labels"] = ROWS[6]["labels"] = None
ROWS[2]["input_ids"] = ROWS[6]["input_ids"] = [3]  # no target
ROWS = [row | {"id": i, "tokens": "own"} for i, row in enumerate(ROWS)]


@pytest.fixture
def data(tmp_path):
    return models.write_rows(tmp_path / "rows.jsonl", ROWS)


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def check(scored):
    model = models.load(models.folder("llama"))
    for row, result in zip(ROWS, scored, strict=True):
        ids = torch.tensor([row["input_ids"]])
        labels = torch.tensor([row.get("labels") or row["input_ids"]])
        output, targets = model(ids, labels=labels), labels[0, 1:]
        logprobs = output.logits[0, :-1].log_softmax(1)[targets >= 0, targets[targets >= 0]]
        assert result == row | {
            "loss": pytest.approx(output.loss.item(), abs=1e-5) if len(targets) else None,
            "token_ids": targets[targets >= 0].tolist(),
            "logprobs": pytest.approx(logprobs.tolist(), abs=1e-5),
        }


def test_each_row_is_scored_in_one_sweep(overspill, open_engine, data, tmp_path):
    folder, output, report = models.folder("llama"), tmp_path / "scores", tmp_path / "report"
    plain = overspill("eval", folder, data=data, report=report)
    read_bytes = json.loads(report.read_text())["disk_read_bytes"]
    assert overspill("eval", folder, data=data, output=output, report=report).rows == plain.rows
    assert json.loads(report.read_text())["disk_read_bytes"] == read_bytes
    check(read(output))
    assert overspill("eval", folder, data=data, output="-").rows == read(output)
    assert open_engine(folder, dtype="f32").score(ROWS) == read(output)
    overspill("eval", folder, data=data, output=data, status=2)
    assert data.read_text() == json_lines(ROWS)


@pytest.mark.memory
def test_many_passes_within_the_least_budget(overspill, tmp_path):
    rows = [row | {"note": "x" * 500} for row in models.rows([40, 3, 61] * 150)]
    data, report = models.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "report"
    words = ["eval", models.folder("llama"), "--data", data, "--output", "-"]
    roomy = overspill(*words, report=report)
    least = json.loads(report.read_text())["minimum_memory_bytes"]
    tight = overspill(*words, memory=least)
    assert tight.peak_bytes <= least
    assert tight.stdout == roomy.stdout
    assert [row["input_ids"] for row in tight.rows] == [row["input_ids"] for row in rows]


@pytest.mark.parametrize("stage", [0, 3])
def test_ranks_keep_the_order(on, data, tmp_path, stage):
    output = tmp_path / "scores"
    result = on(2)("eval", models.folder("llama"), data=data, output=output, zero_stage=stage)
    assert len(result.rows) == 1
    check(read(output))
