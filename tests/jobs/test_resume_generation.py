"""generate --output: a stopped run's rows are never lost, and --resume ends as one run would."""

import fcntl
import json
import os
import shutil
import signal

import chats
import models
import pytest
from command import json_lines, run

SAMPLED = {"max_new_tokens": 6, "temperature": 1, "ignore_eos": True}
# Repeated prompts, and fields that look like results.
ROWS = [
    row | {"id": i, "note": {"a": '"\\\né', "token_ids": [1]}}
    for i, row in enumerate(models.rows([5, 9, 3]) * 3)
]


class Job:
    def __init__(self, command, folder, scratch, rows=ROWS, **flags):
        self.command, self.folder = command, folder
        self.flags = {name: value for name, value in (SAMPLED | flags).items() if value is not None}
        self.rows = models.write_rows(scratch / "rows.jsonl", rows)
        self.output, self.report = scratch / "out.jsonl", scratch / "report.json"
        words = ["generate", folder, "--input", self.rows]
        self.whole = command(*words, status=None, **self.flags).stdout.encode()
        self.lines = self.whole.splitlines(keepends=True)
        assert len(self.lines) == len(rows)

    def __call__(self, *words, command=None, folder=None, **flags):
        words = ["generate", folder or self.folder, "--input", self.rows, *words]
        return (command or self.command)(*words, output=self.output, **self.flags | flags)

    def stop_after(self, count):
        """By a file that can grow no more. Its limit spares the shorter record beside it."""
        kept = b"".join(self.lines[:count])
        said = self(status=1, wrapper=["prlimit", f"--fsize={len(kept) + 20}"]).stderr
        assert f"{count} of the {len(self.lines)} rows; --resume" in said
        assert self.output.read_bytes() == kept

    def refused(self, why, *words, **flags):
        before = self.output.read_bytes()
        assert why in self(*words, status=1, **flags).stderr
        assert self.output.read_bytes() == before

    def resume(self, **flags):
        """Gives the number of rows that were generated."""
        self("--resume", report=self.report, **flags)
        assert self.output.read_bytes() == self.whole
        assert not list(self.output.parent.glob("*.unfinished*"))
        return json.loads(self.report.read_text()).get("new_tokens", 0) / SAMPLED["max_new_tokens"]


@pytest.fixture
def job(overspill, tmp_path):
    return Job(overspill, models.folder("llama"), tmp_path)


@pytest.fixture
def with_notes(tmp_path):
    try:
        os.setxattr(tmp_path, "user.test", b"")
    except OSError:
        pytest.skip("this file system has no extended attributes")


@pytest.mark.quick
def test_a_stopped_run_is_refused_and_then_goes_on(job):
    assert len({str(json.loads(line)["token_ids"]) for line in job.lines}) == len(ROWS)
    job.stop_after(4)
    job.refused("--resume")
    assert job.resume(memory="48MiB", batch_size=2, draft="none", threads=1) == 5


def test_a_run_goes_on_that_stopped_while_rows_waited_for_a_long_one(overspill, tmp_path):
    rows = [row | {"max_new_tokens": 1} for row in ROWS * 5]
    rows[9] = ROWS[0] | {"max_new_tokens": 40}
    job = Job(overspill, models.folder("llama"), tmp_path, rows, batch_size=2)
    job.stop_after(15)
    assert job.resume() * SAMPLED["max_new_tokens"] == 30


def test_a_killed_run_goes_on(paced, tmp_path):
    job = Job(paced, models.folder("llama"), tmp_path)
    kill = {"BEFORE_PASS": f"{4 * SAMPLED['max_new_tokens'] + 2} kill -KILL $PPID"}
    job(batch_size=1, draft="none", env=kill, status=128 + signal.SIGKILL)
    assert job.output.read_bytes() == b"".join(job.lines[:4])
    assert job.resume() == len(ROWS) - 4


@pytest.mark.parametrize("recorded", [True, False])
def test_what_a_power_cut_leaves_is_made_again(job, recorded):
    line = job.lines[4]
    holed = line[:30] + bytes(99) + job.lines[6]
    for rest in (line[:1], line[:-40], line[:-1], line[:-40] + b"\n", bytes(5000), holed):
        job.output.unlink(missing_ok=True)
        if recorded:
            job.stop_after(4)
        job.output.write_bytes(b"".join(job.lines[:4]) + rest)
        job.refused("--resume")
        assert job.resume() == (5 if recorded else 6)  # the last row vouches for the others


def test_resume_starts_without_a_file_and_then_is_done(job, with_notes):
    assert job.resume() == len(ROWS)
    assert job.resume() == 0
    job.refused("other settings", "--resume", seed=1)


def test_a_finished_file_is_replaced_or_extended(job, with_notes):
    for rows, resume in [(ROWS[:4], False), (ROWS, False), (ROWS[:2], False), (ROWS, True)]:
        models.write_rows(job.rows, rows)
        job(f"--resume={resume}")
        assert job.output.read_bytes() == b"".join(job.lines[: len(rows)])
    job.rows.write_text("")
    job.refused("more than the 0 rows", "--resume")


@pytest.mark.parametrize("recorded", [True, False])
def test_another_job_is_refused(job, tmp_path, recorded):
    job.stop_after(4)
    if not recorded:
        (tmp_path / "out.jsonl.unfinished").unlink()
    changes = [{"seed": 1}, {"temperature": 2}, {"max_new_tokens": 7}, {"dtype": "bf16"}]
    for flags in changes:
        job.refused("other settings", "--resume", **flags)
    tuned = models.load(job.folder)
    tuned.model.norm.weight.data[-1] += 1
    other = shutil.copytree(job.folder, tmp_path / "other")
    tuned.save_pretrained(tmp_path / "tuned")
    shutil.copy(tmp_path / "tuned/model.safetensors", other)
    job.refused("another model", "--resume", folder=other)
    for rows, why in [(ROWS[::-1], "line 1"), (ROWS[:2] + ROWS[3:], "line 3"), (ROWS[:3], "more")]:
        models.write_rows(job.rows, rows)
        job.refused(why, "--resume")
    models.write_rows(job.rows, ROWS)
    job.resume(folder=shutil.copytree(job.folder, tmp_path / "moved"))


def test_another_template_is_refused_and_a_date_is_kept(paced, tmp_path):
    folder = models.copy(models.folder("llama", vocab_size=258), tmp_path / "model")
    chats.write_tokenizer(folder, "{{ strftime_now('%Y') }}{{ messages[0].content }}")
    rows = [{"messages": [chats.says("user", f"Row {i}")], "pad": "." * 99} for i in range(6)]
    job = Job(paced, folder, tmp_path, rows)
    job.stop_after(3)
    record = tmp_path / "out.jsonl.unfinished"
    fields = json.loads(record.read_text())
    record.write_text(json.dumps(fields | {"began_at": 10**9}))
    job.refused("chat template", "--resume")  # the year was taken from the record
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    record.write_text(json.dumps(fields))
    job.refused("chat template", "--resume")


def test_a_users_file_is_not_taken_for_a_torn_row(job, tmp_path):
    for text in (b"my notes", b"my\nnotes\n", b"\0\0binary", json.dumps(ROWS[0]).encode()):
        job.output.write_bytes(text)
        job.refused("line 1", "--resume")
    mine = tmp_path / "out.jsonl.unfinished"
    mine.write_text("mine")
    job.refused("in the way")
    assert mine.read_text() == "mine"


def test_nothing_else_replaces_a_stopped_runs_rows(overspill, job, model, tmp_path):
    job.stop_after(4)
    before, link = job.output.read_bytes(), tmp_path / "link"
    link.symlink_to(job.output)
    other = models.write_rows(tmp_path / "other.jsonl", models.rows([4], vocabulary=200))
    for words in [
        ["generate", model, "--input", other, "--output"],
        ["generate", model, "--prompt", "a", "--output"],
        ["tokenize", model, "--input", other, "--output"],
        ["eval", model, "--data", other, "--report"],
    ]:
        assert "--resume" in overspill(*words, link, status=1).stderr
    assert job.output.read_bytes() == before
    job.output.unlink()  # which is how to start anew
    job(seed=1)
    assert job.output.read_bytes().count(b"\n") == len(ROWS)


def test_two_runs_do_not_mix(overspill, job):
    with job.output.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        job.refused("another run", "--resume")
        words = ["tokenize", job.folder, "--input", job.rows]
        assert "another run" in overspill(*words, output=job.output, status=1).stderr


def test_rows_that_are_too_long_are_kept_and_still_fail(overspill, tmp_path):
    long = models.rows([300])
    job = Job(overspill, models.folder("llama"), tmp_path, [*ROWS[:2], *long, *ROWS[2:], *long])
    job.output.write_bytes(b"".join(job.lines[:3]))
    for _ in range(2):
        assert "2 prompts are too long" in job("--resume", status=1).stderr
        assert job.output.read_bytes() == job.whole
    job(status=1)  # it is finished all the same


def test_rows_past_max_length_still_fail(overspill, tmp_path):
    folder = shutil.copytree(models.folder("llama"), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"max_length": 8}')
    job = Job(overspill, folder, tmp_path, max_new_tokens=None)
    job.stop_after(4)
    for _ in range(2):
        assert "max_length" in job("--resume", status=1).stderr
        assert job.output.read_bytes() == job.whole


def test_rows_may_come_from_standard_input(overspill, job):
    job.stop_after(4)
    flags = {"output": job.output, "input": json_lines(ROWS), "resume": True}
    overspill("generate", job.folder, "--input", "-", **flags, **SAMPLED)
    assert job.output.read_bytes() == job.whole


@pytest.mark.parametrize("flags", [{}, {"tensor_parallel": True}])
def test_ranks_go_on(on, job, flags):
    job.stop_after(5)
    job.refused("--resume", command=on(2))
    for _ in range(2):
        job.resume(command=on(3), threads=1, **flags)


def test_python_goes_on(open_engine, job):
    import overspill

    job.stop_after(4)
    engine = open_engine(job.folder, opener=overspill.init_inference)
    with pytest.raises(overspill.InputError, match="--resume"):
        engine.generate_file(ROWS, job.output, **SAMPLED)
    with pytest.raises(overspill.UsageError, match="only read"):
        engine.generate_file(job.rows, job.rows)
    engine.generate_file(ROWS, job.output, resume=True, **SAMPLED)
    assert job.output.read_bytes() == job.whole


@pytest.mark.memory
def test_a_large_file_takes_neither_memory_nor_page_cache(overspill):
    scratch = overspill.cache / "large"  # on a disk
    scratch.mkdir()
    rows = [row | {"x": "y" * 100_000} for row in models.rows([2] * 500)]
    job = Job(overspill, models.folder("llama"), scratch, rows, memory="40MiB")
    job.output.write_bytes(b"".join(job.lines[:450]))
    assert job("--resume").peak_bytes <= 40 << 20
    assert int(run("fincore", "--bytes", "--noheadings", "--output=RES", job.output)) < 8 << 20
    assert job.output.read_bytes() == job.whole
    shutil.rmtree(scratch)
