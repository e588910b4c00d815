"""Bad input gets one error that names the file and the cause, and leaves nothing half-written."""

import json
import os
import re
import tempfile

import models
import pytest
from command import errors_in

pytestmark = pytest.mark.quick

GOOD_ROW = '{"input_ids": [5, 6, 7]}\n'


@pytest.fixture
def rows(tmp_path):
    return models.write_rows(tmp_path / "rows.jsonl", models.rows([7, 12, 5]))


def only_error(result):
    (message,) = errors_in(result.stderr)
    return message


@pytest.fixture(params=["generate", "train", "eval"])
def refusal(request, overspill, tmp_path):
    """Runs each command in turn, sees it fail before it begins, and gives its message."""

    def run(model, rows):
        result_path = tmp_path / "result"
        words = {
            "generate": ["--input", rows, "--max-new-tokens", 2, "--output", result_path],
            "train": ["--data", rows, "--output-dir", result_path],
            "eval": ["--data", rows, "--output", result_path],
        }[request.param]
        result = overspill(request.param, model, *words, status=1)
        assert not result_path.exists()
        assert "Plan to" not in result.stderr
        return only_error(result)

    return run


def dangle(path):
    path.unlink()
    path.symlink_to("../blobs/gone")


HARMS = {
    "is truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "is missing": lambda path: path.unlink(),
    "is a Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec"),
    "is a dangling link": dangle,
}


@pytest.mark.parametrize("cause", HARMS)
def test_the_last_shard_is_named_before_any_work(refusal, rows, tmp_path, cause):
    model = models.copy(models.folder("llama", layout="sharded"), tmp_path / "model")
    HARMS[cause](shard := max(model.glob("*.safetensors")))
    assert f"{shard.name} {cause}" in refusal(model, rows)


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


def test_training_without_a_target_fails(overspill, tmp_path):
    rows = [{"input_ids": [5, 6], "labels": [-100, -100]}, {"input_ids": [5]}]
    data, tuned = models.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "tuned"
    result = overspill("train", models.folder("llama"), data=data, output_dir=tuned, status=1)
    assert "no row has a target" in only_error(result)
    assert not tuned.exists()


@pytest.mark.parametrize(("command", "flag"), [("eval", "--data"), ("generate", "--input")])
def test_many_rows_do_not_spill_into_ram(overspill, tmp_path, command, flag):
    rows = models.write_rows(tmp_path / "rows.jsonl", models.rows([200] * 200))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as ram:
        result = overspill(command, models.folder("llama"), flag, rows, offload_dir=ram, status=1)
    assert f"{ram} is kept in RAM" in only_error(result)


def test_spills_that_the_disk_cannot_hold_are_refused_at_once(overspill, rows):
    """Each token has 1 MiB of keys and values, and each row may have 8 million."""
    sizes = dict.fromkeys(["hidden_size", "num_attention_heads", "num_key_value_heads"], 8)
    sizes |= {"head_dim": 512, "num_hidden_layers": 32, "max_position_embeddings": 2**24}
    words = ["generate", models.folder("llama", **sizes), "--input", rows]
    result = overspill(*words, max_new_tokens=2**23, memory="4GiB", status=1)
    expected = f"not enough disk space at {overspill.cache}.*KV cache.* needs [0-9.]+ TiB, and"
    assert re.search(expected, only_error(result))
    assert not result.stdout


# A limit on file size fails a write just as a full disk does, and needs no mount.


def test_no_room_to_spill(overspill, rows, tmp_path):
    report, tuned = tmp_path / "report.json", tmp_path / "tuned"
    words = ["train", models.folder("large"), "--data", rows, "--output-dir", tuned]
    overspill(*words, dry_run=True, report=report)
    minimum = json.loads(report.read_text())["minimum_memory_bytes"]
    result = overspill(*words, memory=minimum, status=1, wrapper=["prlimit", "--fsize=1000000"])
    assert re.search(f" MiB .*{overspill.cache}.*: File too large", only_error(result))
    assert "step 1" not in result.stderr
    assert not list(tuned.glob("*"))


def test_no_room_for_the_export(overspill, rows, tmp_path):
    tuned, limit = tmp_path / "tuned", ["prlimit", "--fsize=100000"]
    model = models.folder("llama")
    result = overspill("train", model, data=rows, output_dir=tuned, status=1, wrapper=limit)
    assert re.search(f" KiB .*{tuned}.*: File too large", only_error(result))
    assert {path.suffix for path in tuned.iterdir()} <= {".jsonl", ".svg"}


def test_a_full_device_for_results(overspill, rows):
    result = overspill("eval", models.folder("llama"), data=rows, output="/dev/full", status=1)
    assert only_error(result) == "overspill: cannot write /dev/full: No space left on device"
