"""The command's own work: flags, help, where results go, progress and signals."""

import json
import os
import pty
import re
import shutil
import signal
import time

import chats
import models
import pytest
import torch
from command import json_lines, read_until

pytestmark = pytest.mark.quick

BRIEFLY = {"max_new_tokens": 5, "ignore_eos": True}
ENDLESSLY = {"max_steps": 1_000_000, "per_device_train_batch_size": 2}


@pytest.fixture
def rows(tmp_path):
    return models.write_rows(tmp_path / "rows.jsonl", models.rows([7, 12, 5, 9]))


# ---- Flags ----


def test_version(overspill):
    assert re.fullmatch(r"overspill \d+\.\d+\.\d+\n", overspill("--version").stdout)


@pytest.mark.parametrize(
    ("command", "listed", "unlisted"),
    [
        ("generate", "--temperature T", "--learning-rate"),
        ("train", "--learning-rate X", "--temperature"),
        ("eval", "--memory SIZE", "--output-dir"),
        ("tokenize", "--memory SIZE", "--dtype"),
    ],
)
def test_help_lists_a_commands_own_flags(overspill, command, listed, unlisted):
    text = overspill(command, "--help").stdout
    assert listed in text
    assert unlisted not in text
    assert text == overspill("help", command).stdout
    assert f"\n  {command} " in overspill("--help").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "no command given"),
        ("trian m", "did you mean 'train'?"),
        ("evaluate m", "did you mean 'eval'?"),
        ("--memory 1G train m", "the command comes first"),
        ("train m --learning-rte 1", "did you mean --learning-rate?"),
        ("train m --epochs 1", "did you mean --num-train-epochs?"),
        ("train m --zzzzzz", "unknown flag --zzzzzz\n"),
        ("train m --temperature 1", "--temperature does not apply to train"),
        ("eval m --input x", "its rows come from --data"),
        ("train m --data x", "train needs --output-dir DIR"),
        ("train --data x --output-dir y", "train needs a MODEL"),
        ("eval m --output x --output y", "--output is given twice"),
        ("eval m --data - --data -", "standard input can be read only once"),
        ("train m --data - --eval-data - --output-dir y", "cannot both be standard input"),
        ("train m --data x --output-dir=", "--output-dir is empty"),
        ("generate m", "generate needs --input FILE or --prompt TEXT"),
        ("generate m --prompt a --input x", "not both"),
        ("generate m --input x --resume", "a regular file as --output"),
        ("generate m --prompt a --output x --resume", "needs rows from --input"),
        ("generate m --prompt two words", "unexpected 'words'"),
        ("generate m --prompt --memory 1G", "--prompt needs a value"),
        ("generate m --prompt a --memory", "--memory needs a value"),
        ("generate m --prompt a --memory lots", "lots"),
        ("generate m --prompt a --ignore-eos=maybe", "takes true or false"),
    ],
)
def test_wrong_usage_is_explained(overspill, line, message):
    result = overspill(*line.split(), status=2)
    assert message in result.stderr
    assert not result.stdout


def test_every_spelling_of_a_flag_means_the_same(overspill, model, rows):
    input_file = f"--input={rows}"
    plain = overspill("generate", model, input_file, **BRIEFLY).rows
    assert [len(row["token_ids"]) for row in plain] == [5] * 4
    for words in [
        ["--max_new_tokens=5", "--ignore_eos", "True", "--dry-run", "false", model],
        ["--max-new-tokens", 9, "--max-new-tokens", 5, "--ignore-eos", model, "--dry_run=False"],
        ["--max-new-tokens=5", "--ignore-eos=true", "--", model],
    ]:
        assert overspill("generate", input_file, *words).rows == plain


def test_messages_cannot_drive_the_terminal(overspill):
    assert "'\\x1b[2J\\u009b2J'" in overspill("\x1b[2J\x9b2J", status=2).stderr


# ---- Results ----


def test_prompts_print_the_text_that_rows_hold(overspill, model):
    prompts = ['a "quoted\\" \t\n\x01 prompt', "--- naïve 猫", '","input_ids":[1],"x":"']
    lines = json_lines({"prompt": prompt} for prompt in prompts)
    rows = overspill("generate", model, "--input", "-", input=lines, **BRIEFLY).rows
    words = [word for prompt in prompts for word in ("--prompt", prompt)]
    printed = overspill("generate", model, *words, **BRIEFLY).stdout
    assert [row["prompt"] for row in rows] == prompts
    assert printed == "".join(row["generated_text"] + "\n" for row in rows)


def test_eval_prints_what_transformers_computes(overspill, model, tmp_path):
    (row,) = models.rows([30])
    ids = torch.tensor([row["input_ids"]])
    loss = models.load(model)(ids, labels=ids).loss
    (score,) = overspill("eval", model, data=models.write_rows(tmp_path / "r.jsonl", [row])).rows
    expected = {"loss": loss.item(), "perplexity": loss.exp().item(), "tokens": 29}
    assert score == pytest.approx(expected, rel=1e-4)


@pytest.mark.memory
def test_tokenize_holds_a_budget_on_any_threads(overspill, tmp_path):
    chats.write_tokenizer(tmp_path)
    texts = [{"text": "fog " * 300}] * 500 + [{"text": "wick" * 50_000}]
    words = ["tokenize", tmp_path, "--input", models.write_rows(tmp_path / "texts.jsonl", texts)]
    expected, budgets = overspill(*words, threads=1).stdout, [1 << 20]
    while (result := overspill(*words, memory=budgets[-1], threads=3, status=None)).returncode:
        budgets.append(int(re.search(r"needs at least (\d+) bytes", result.stderr)[1]))
        assert budgets[-1] > budgets[-2]
    assert len(budgets) > 2  # refused at the start, and at the long row
    assert result.stdout == expected
    assert result.peak_bytes <= budgets[-1]


def test_output_replaces_a_longer_file(overspill, model, rows, tmp_path):
    output = tmp_path / "out.jsonl"
    output.write_text("earlier\n" * 10000)
    assert not overspill("tokenize", model, "--input", rows, output=output).stdout
    assert output.read_text() == overspill("tokenize", model, "--input", rows).stdout


@pytest.mark.parametrize("flag", ["--output", "--report"])
def test_the_input_is_never_overwritten(overspill, model, rows, tmp_path, flag):
    before = rows.read_text()
    (tmp_path / "link").symlink_to(rows)
    result = overspill("generate", model, "--input", rows, flag, tmp_path / "link", status=2)
    assert "also --input" in result.stderr
    redirect = ["sh", "-c", 'exec "$@" <"$0"', rows]
    overspill("generate", model, "--input", "-", flag, rows, status=2, wrapper=redirect)
    assert rows.read_text() == before


@pytest.mark.parametrize("flag", ["--output", "--report"])
def test_no_file_of_the_model_is_overwritten(overspill, model, rows, tmp_path, flag):
    folder = shutil.copytree(model, tmp_path / "model")
    config = tmp_path / "deepspeed.json"
    config.write_text("{}")
    (tmp_path / "soft").symlink_to(folder / "tokenizer.json")
    (tmp_path / "hard").hardlink_to(folder / "config.json")
    for path in (folder / "model.safetensors", tmp_path / "soft", tmp_path / "hard", config):
        before = path.read_bytes()
        for words in (["generate", folder, "--input", rows], ["eval", folder, "--data", rows]):
            assert str(path) in overspill(*words, flag, path, deepspeed=config, status=2).stderr
        assert path.read_bytes() == before


def test_standard_output_is_not_appended_to_an_input(overspill, model, rows, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    for path, words in [
        (rows, ["tokenize", folder, "--input", rows]),
        (rows, ["chat", folder]),
        (folder / "config.json", ["generate", folder, "--prompt", "a"]),
    ]:
        before = path.read_bytes()
        overspill(*words, status=2, wrapper=["sh", "-c", 'exec "$@" <"$0" >>"$0"', path])
        assert path.read_bytes() == before


def test_the_report_replaces_no_result(overspill, model, rows, tmp_path):
    tuned = tmp_path / "tuned"
    (tmp_path / "link").symlink_to(tuned)
    names = ["log.jsonl", "config.json", "tokenizer.json", "overspill_record.json"]
    for name in ("", "checkpoint-1/state.json", *names):
        report = tmp_path / "link" / name
        overspill("train", model, data=rows, output_dir=tuned, report=report, status=2)
    assert not tuned.exists()
    both = tmp_path / "both"
    overspill("eval", model, data=rows, output=both, report=f"{tmp_path}/./both", status=2)
    overspill("eval", model, data=rows, report=both, wrapper=["sh", "-c", 'exec "$@" >"$0"', both])
    score, report = both.read_text().split("\n", 1)
    assert "loss" in json.loads(score)
    assert "seconds" in json.loads(report)


@pytest.mark.parametrize("closed", [">&- 2>&-", "<&- >&- 2>&-", "<&- 2>&-"])
@pytest.mark.parametrize("installed", [False, True], ids=["built", "by-pip"])
def test_closed_streams_send_nothing_into_files(
    overspill, python, model, rows, tmp_path, closed, installed
):
    command, start = (python, ["-m", "overspill"]) if installed else (overspill, [])
    flags = {"data": rows, "output_dir": tmp_path / "tuned", "max_steps": 2}
    command(*start, "train", model, wrapper=["sh", "-c", f'exec "$@" {closed}', "sh"], **flags)
    log = (tmp_path / "tuned/log.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in log] == [1, 2]


def test_results_for_a_closed_stream_are_a_failure(overspill, model, rows):
    closed = ["sh", "-c", 'exec "$@" >&-', "sh"]
    said = overspill("generate", model, "--input", rows, status=1, wrapper=closed).stderr
    assert "cannot write standard output" in said


def test_an_early_failure_spares_earlier_files(overspill, model, rows, tmp_path):
    earlier = {name: tmp_path / name for name in ("output", "report")}
    for path in earlier.values():
        path.write_text("earlier")
    overspill("generate", model, "--input", rows, memory="1MiB", status=1, **earlier)
    assert [path.read_text() for path in earlier.values()] == ["earlier"] * 2
    overspill("generate", model, "--input", rows, memory="1MiB", status=1, output=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_row_that_does_not_fit_is_taken_back(overspill, model, rows, tmp_path):
    whole = overspill("tokenize", model, "--input", rows).stdout.splitlines(keepends=True)
    limit = ["prlimit", f"--fsize={len(whole[0] + whole[1]) + 10}"]
    output = tmp_path / "out.jsonl"
    result = overspill("tokenize", model, "--input", rows, output=output, status=1, wrapper=limit)
    assert f"cannot write {output}: File too large" in result.stderr
    assert output.read_text() == whole[0] + whole[1]


def test_a_closed_pipe_ends_the_job_quietly(overspill, model, tmp_path):
    many = models.write_rows(tmp_path / "many.jsonl", models.rows([100] * 2000))
    with overspill.start("tokenize", model, "--input", many) as process:
        assert "input_ids" in json.loads(process.stdout.readline())
        process.stdout.close()
        assert "overspill:" not in process.stderr.read()
        assert process.wait() == 1


# ---- Plans and reports ----


@pytest.mark.parametrize("command", ["generate", "train", "eval"])
def test_a_dry_run_needs_no_data(overspill, model, tmp_path, command):
    report = tmp_path / "report.json"
    result = overspill(command, model, dry_run=True, memory="1GB", report=report)
    plan = json.loads(report.read_text())
    assert 0 < plan["minimum_memory_bytes"] < plan["memory_budget_bytes"] == 10**9
    assert "weights" in result.stdout.lower()


def test_a_dry_run_writes_nothing(overspill, model, rows, tmp_path):
    overspill("train", model, data=rows, output_dir=tmp_path / "tuned", dry_run=True)
    overspill("generate", model, "--input", rows, output=tmp_path / "out", dry_run=True)
    assert list(tmp_path.iterdir()) == [rows]


def test_the_report_can_go_in_the_output_folder(overspill, model, rows, tmp_path):
    tuned = tmp_path / "tuned"
    overspill("train", model, data=rows, output_dir=tuned, report=tuned / "report.json")
    report = json.loads((tuned / "report.json").read_text())
    assert report["disk_read_bytes"] >= 0.9 * (model / "model.safetensors").stat().st_size
    assert min(report[key] for key in ("disk_written_bytes", "peak_memory_bytes", "seconds")) > 0


@pytest.mark.parametrize("name", ["no/such/folder.json", "."])
def test_an_unwritable_report_is_refused_before_training(overspill, model, rows, tmp_path, name):
    tuned, report = tmp_path / "tuned", tmp_path / name
    result = overspill("train", model, data=rows, output_dir=tuned, report=report, status=1)
    assert f"cannot write {report}" in result.stderr
    assert not tuned.exists()


# ---- Progress and signals ----


def test_a_log_gets_one_plain_line_a_step(overspill, model, rows, tmp_path):
    result = overspill("train", model, data=rows, output_dir=tmp_path / "tuned", max_steps=3)
    log = (tmp_path / "tuned/log.jsonl").read_text().splitlines()
    shown = re.findall(r"^step (\d)/3: loss ([\d.]+),", result.stderr, re.MULTILINE)
    assert shown == [(str(row["step"]), f"{row['loss']:.4f}") for row in map(json.loads, log)]
    assert len(shown) == 3
    assert not set(result.stderr) & {"\r", "\x1b"}


def test_a_terminal_gets_a_bar(overspill, model, rows, tmp_path):
    ours, theirs = pty.openpty()
    flags = {"data": rows, "output_dir": tmp_path / "tuned", **ENDLESSLY}
    with overspill.start("train", model, stderr=theirs, env={"TERM": "xterm"}, **flags) as process:
        os.close(theirs)
        shown = b""
        while b"tokens/s" not in shown:
            shown += os.read(ours, 4096)
        process.kill()
    os.close(ours)
    assert re.search(
        rb"\rtraining \[[#.]+\] \d+/1000000 steps, loss [\d.]+, [\d.]+ tokens/s", shown
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_step_and_saves(overspill, model, rows, tmp_path, number):
    tuned = tmp_path / "tuned"
    with overspill.start("train", model, data=rows, output_dir=tuned, **ENDLESSLY) as process:
        read_until(process.stderr, "step 2/")
        process.send_signal(number)
        assert "stopping" in process.stderr.read()
        assert process.wait() == 1
    last = json.loads((tuned / "log.jsonl").read_text().splitlines()[-1])
    assert (tuned / f"checkpoint-{last['step']}").is_dir()
    assert not (tuned / "config.json").exists()


def test_a_second_signal_exits_at_once(overspill, model, tmp_path):
    fifo = tmp_path / "rows.jsonl"
    os.mkfifo(fifo)
    # Once both ends are open, the command waits for a row that never comes.
    with overspill.start("eval", model, data=fifo) as process, fifo.open("w"):
        process.send_signal(signal.SIGINT)
        read_until(process.stderr, "stopping")
        while process.poll() is None:
            process.send_signal(signal.SIGTERM)
            time.sleep(0.05)
    assert process.returncode == -signal.SIGTERM
