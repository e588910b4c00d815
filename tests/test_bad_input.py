"""Bad input gets one error that names the file and the cause, and leaves nothing half-written."""

import json
import os
import tempfile

import models
import pytest
from conftest import errors_in

GOOD_ROW = '{"input_ids": [5, 6, 7]}\n'


@pytest.fixture
def rows(tmp_path):
    return models.write_rows(tmp_path / "rows.jsonl", models.rows([7, 12, 5]))


def only_error(result):
    (message,) = errors_in(result.stderr)
    return message


@pytest.fixture(params=["generate", "train", "eval"])
def refusal(request, overspill, tmp_path):
    """Runs each command in turn, sees it fail with nothing written, and gives its message."""

    def run(model, rows):
        result_path = tmp_path / "result"
        words = {
            "generate": ["--input", rows, "--max-new-tokens", 2, "--output", result_path],
            "train": ["--data", rows, "--output-dir", result_path],
            "eval": ["--data", rows, "--output", result_path],
        }[request.param]
        result = overspill(request.param, model, *words, status=1)
        assert not result_path.exists()
        return only_error(result)

    return run


@pytest.fixture
def sharded(tmp_path):
    return models.copy(models.folder("llama", layout="sharded"), tmp_path / "model")


def test_a_truncated_shard(refusal, sharded, rows):
    shard = max(sharded.glob("*.safetensors"))
    os.truncate(shard, shard.stat().st_size - 1)
    message = refusal(sharded, rows)
    assert shard.name in message
    assert "truncated" in message


def test_a_missing_shard(refusal, sharded, rows):
    shard = max(sharded.glob("*.safetensors"))
    shard.unlink()
    assert shard.name in refusal(sharded, rows)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "mamba"),
        (models.rope("corkscrew"), "corkscrew"),
    ],
)
def test_an_unknown_kind_of_model(refusal, rows, tmp_path, changes, cause):
    message = refusal(models.copy(models.folder("llama"), tmp_path / "model", **changes), rows)
    assert "config.json" in message
    assert cause in message


def test_a_missing_model(refusal, rows, tmp_path):
    assert str(tmp_path / "nowhere") in refusal(tmp_path / "nowhere", rows)


def test_missing_rows(refusal, tmp_path):
    message = refusal(models.folder("llama"), tmp_path / "nothing.jsonl")
    assert "nothing.jsonl: No such file" in message


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (json.dumps({"input_ids": [5, models.VOCABULARY]}), str(models.VOCABULARY)),
        ('{"input_ids": [5, -1]}', "-1"),
        ('{"input_ids": [5, 6}', "JSON"),
        ('{"question": "why?"}', "input_ids"),
    ],
)
def test_a_bad_row_is_named_before_any_work(refusal, tmp_path, line, cause):
    path = tmp_path / "rows.jsonl"
    path.write_text(GOOD_ROW * 40 + line + "\n" + GOOD_ROW)
    _, file, rest = refusal(models.folder("llama"), path).partition(str(path))
    assert file
    assert "41" in rest
    assert cause in rest


@pytest.mark.parametrize(("command", "flag"), [("eval", "--data"), ("generate", "--input")])
def test_many_rows_do_not_spill_into_ram(overspill, tmp_path, command, flag):
    rows = models.write_rows(tmp_path / "rows.jsonl", models.rows([200] * 200))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as ram:
        result = overspill(command, models.folder("llama"), flag, rows, offload_dir=ram, status=1)
    assert f"{ram} is kept in RAM" in only_error(result)


# A limit on file size fails a write just as a full disk does, and needs no mount.


def test_no_room_to_spill(overspill, rows, tmp_path):
    report, tuned = tmp_path / "report.json", tmp_path / "tuned"
    words = ["train", models.folder("large"), "--data", rows, "--output-dir", tuned]
    overspill(*words, dry_run=True, report=report)
    minimum = json.loads(report.read_text())["minimum_memory_bytes"]
    result = overspill(*words, memory=minimum, status=1, wrapper=["prlimit", "--fsize=1000000"])
    assert str(overspill.cache) in only_error(result)
    assert "File too large" in only_error(result)
    assert "step 1" not in result.stderr
    assert not list(tuned.glob("*"))


def test_no_room_for_the_export(overspill, rows, tmp_path):
    tuned, limit = tmp_path / "tuned", ["prlimit", "--fsize=100000"]
    model = models.folder("llama")
    result = overspill("train", model, data=rows, output_dir=tuned, status=1, wrapper=limit)
    assert str(tuned) in only_error(result)
    assert "File too large" in only_error(result)
    assert {path.suffix for path in tuned.iterdir()} <= {".jsonl", ".svg"}


def test_a_full_device_for_results(overspill, rows):
    result = overspill("eval", models.folder("llama"), data=rows, output="/dev/full", status=1)
    assert only_error(result) == "overspill: cannot write /dev/full: No space left on device"
