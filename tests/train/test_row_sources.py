"""Several files, folders, archives and mapped columns; held-out rows; and rows shown as text."""

import gzip
import itertools
import json
import math
import random
import re
import subprocess
import tarfile

import chats
import models
import pytest
import transformers
from chats import says
from command import errors_in, json_lines
from runs import Run

pytestmark = pytest.mark.quick

MIB = 1 << 20


def ids_rows(count, first=0):
    """Each is told from the others by its first two ids."""
    return [{"input_ids": [i % 50, i // 50 % 50, 7, i % 9]} for i in range(first, first + count)]


def zstd(data, *flags):
    return subprocess.check_output(["zstd", "-q", *flags], input=data)


PACKERS = {".gz": gzip.compress, ".zst": zstd}


def write(path, content):
    if isinstance(content, list):
        content = json_lines(content)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    chats.write_tokenizer(folder, chats.TEMPLATES["smollm2"])
    return folder


@pytest.fixture
def read(overspill, words):
    def run(*arguments, **flags):
        rows = overspill("tokenize", words, *arguments, **flags).rows
        return [{"input_ids": row["input_ids"]} for row in rows]

    return run


@pytest.fixture
def refusal(overspill, words):
    def run(*arguments, status=1, **flags):
        (error,) = errors_in(
            overspill("tokenize", words, *arguments, status=status, **flags).stderr
        )
        return error

    return run


# ---- Several files


def test_files_are_read_in_the_order_given(read, tmp_path):
    rows = ids_rows(6)
    array = write(tmp_path / "z.json", json.dumps(rows[:2]))
    table = write(tmp_path / "a.csv", f'input_ids\n"{rows[2]["input_ids"]}"')
    lines = write(tmp_path / "m.jsonl", json_lines(rows[4:]).rstrip())
    piped = json_lines(rows[3:4])
    assert read("--data", array, "--data", table, "-", lines, input=piped) == rows


def test_a_folder_is_its_files_in_natural_order(overspill, words, read, tmp_path):
    rows, folder = ids_rows(12), tmp_path / "data"
    for i, row in enumerate(rows):
        suffix = ["", *PACKERS][i % 3]
        write(
            folder / f"part-{i}.jsonl{suffix}", PACKERS.get(suffix, bytes)(json.dumps(row).encode())
        )
    for name in ("README.txt", "._part-1.jsonl", "_SUCCESS", "part-1.jsonl.bak", "old/a.jsonl"):
        write(folder / name, "not rows")
    assert read(data=folder) == rows
    said = overspill("tokenize", words, data=folder).stderr
    assert "12 files, from part-0.jsonl to part-11.jsonl.zst; leaving out old and 1 more" in said


def test_the_splits_of_a_folder_are_not_mixed(read, refusal, tmp_path):
    write(tmp_path / "train-1.jsonl", ids_rows(2))
    write(tmp_path / "train-2.jsonl", ids_rows(2, 2))
    write(tmp_path / "my_dev.jsonl", ids_rows(2, 4))
    assert f"as in {tmp_path}:train" in refusal(data=tmp_path)
    assert read(data=f"{tmp_path}:train") == ids_rows(4)
    assert read(data=f"{tmp_path}:validation") == ids_rows(2, 4)
    assert 'no file of the split "test"' in refusal(data=f"{tmp_path}:test")


def test_messages_name_the_file_among_several(overspill, words, refusal, tmp_path):
    good = write(tmp_path / "good.jsonl", ids_rows(3))
    bad = write(tmp_path / "bad.jsonl", [{"text": "a"}, {"text": "long" * 9}, {"title": "b"}])
    assert f"{bad}:3: a row needs" in refusal("--data", good, bad)
    write(bad, [{"text": "a"}, {"text": "long" * 9}])
    said = overspill("tokenize", words, "--data", good, bad, max_length=9).stderr
    assert f"1 row was cut to --max-length 9 (first at {bad}:2)" in said
    missing = overspill("tokenize", words, "--data", good, tmp_path / "none", status=1)
    assert (missing.stdout, f"cannot open {tmp_path}/none" in missing.stderr) == ("", True)


def test_no_file_of_the_rows_is_written(overspill, refusal, tmp_path):
    first, folder = write(tmp_path / "first.jsonl", ids_rows(2)), tmp_path / "data"
    member, target = write(folder / "a.jsonl", ids_rows(2)), write(tmp_path / "b", ids_rows(2))
    (folder / "link.jsonl").symlink_to(target)
    for output in (first, member, target, folder / "new.jsonl"):
        assert "would write" in refusal("--data", first, folder, output=output, status=2)
    run = Run(overspill, tmp_path, max_steps=1, overwrite_output_dir=True)
    log = write(run.output / "log.jsonl", ids_rows(2))
    for flag, rows in [("--data", log), ("--eval-data", log), ("--data", run.output)]:
        said = overspill(*run.arguments, flag, first, rows, **run.flags, status=2).stderr
        assert "which are only read" in said
    assert {path.read_text() for path in (first, member, target, log)} == {json_lines(ids_rows(2))}


def test_a_run_is_the_same_job_only_if_every_file_is(overspill, tmp_path):
    whole = Run(overspill, tmp_path, "whole", rows=ids_rows(8), max_steps=2, save_steps=1)
    whole()
    parts = Run(overspill, tmp_path, "parts", max_steps=2, save_steps=1)
    parts.flags["data"] = write(tmp_path / "data/1.jsonl", ids_rows(5)).parent
    write(tmp_path / "data/2.jsonl", ids_rows(3, 5))
    parts()
    assert parts.bits() == whole.bits()
    write(tmp_path / "data/2.jsonl", ids_rows(3, 6))
    assert "the training data has changed" in parts.again(status=1).stderr


# ---- Archives


@pytest.mark.parametrize("suffix", PACKERS)
def test_an_archive_gives_the_rows_of_all_its_members(read, tmp_path, suffix):
    rows = ids_rows(3000)
    text = b"\xef\xbb\xbf" + json_lines(rows).replace("\n", "\r\n").encode()
    cuts = [0, 1, 1, 30001, len(text)]  # within the mark, an empty member, and within a row
    members = b"".join(PACKERS[suffix](text[a:b]) for a, b in itertools.pairwise(cuts))
    skippable, padding = b"\x50\x2a\x4d\x18\x02\0\0\0ab", bytes(512)
    packed = members + padding if suffix == ".gz" else skippable + members
    assert read(data=write(tmp_path / "no-suffix", packed)) == rows
    book = write(tmp_path / f"book.txt{suffix}", PACKERS[suffix](b"{one} two"))
    assert read(data=book) == read(data=write(tmp_path / "book.txt", "{one} two"))


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_damaged_archive_is_never_a_shorter_dataset(refusal, tmp_path, suffix):
    first, second = (PACKERS[suffix](json_lines(ids_rows(900, n)).encode()) for n in (0, 900))
    whole, good = first + second, write(tmp_path / "good.jsonl", ids_rows(2))
    ends = [0, 1, 3, 9, len(first) - 1, len(first) + 1, len(first) + 20, len(whole) - 1]
    flips = [40, len(first) - 2, len(first), len(first) + len(second) // 2, len(whole) - 3]
    damaged = [whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :] for at in flips]
    for content in [*(whole[:end] for end in ends), *damaged, whole + b"garbage"]:
        path = write(tmp_path / f"rows.jsonl{suffix}", content)
        error = refusal("--data", good, path)
        assert re.search(rf"{re.escape(str(path))}.* is (truncated|damaged)", error)


def test_an_archive_of_files_is_refused(refusal, tmp_path):
    with tarfile.open(tmp_path / "rows.tar.gz", "w:gz") as archive:
        archive.add(write(tmp_path / "rows.jsonl", ids_rows(2)), "rows.jsonl")
    assert "tar files are not read; unpack it" in refusal(data=tmp_path / "rows.tar.gz")


@pytest.mark.memory
@pytest.mark.parametrize("command", ["eval", "generate"])
def test_the_window_of_an_archive_is_within_the_budget(overspill, tmp_path, command):
    row = json_lines([{"input_ids": [1, 2]}]).encode()
    text = row + (b" " * 8191 + b"\n") * (80 * MIB // 8192) + row
    path = write(tmp_path / "rows.jsonl.zst", zstd(text, "-1", "--long=26"))
    job = [command, models.folder("llama"), "--data" if command == "eval" else "--input", path]
    job += ["--max-new-tokens", 1] * (command == "generate")
    refused = overspill(*job, memory="40MiB", status=1)
    assert f"{path}: unpacking its zstd data takes at least 64" in refused.stderr
    assert refused.peak_bytes < 40 * MIB
    least = int(re.search(r"--memory (\d+)MiB", refused.stderr)[1])
    assert 64 * MIB < overspill(*job, memory=f"{least + 1}MiB").peak_bytes < (least + 1) * MIB


# ---- Columns

QUESTION = {
    "question": "Why?",
    "Answer": " So.",
    "prompt": "unused",
    "messages": [says("user", "x")],
}
MAPPED = ["--column", "prompt=question", "--column", "completion=answer"]


def test_columns_are_mapped(overspill, words, tmp_path):
    def tokens(content, *arguments):
        return overspill("tokenize", words, *arguments, data=write(tmp_path / "rows", content)).rows

    expected = tokens([{"prompt": "Why?", "completion": " So."}])
    assert tokens([QUESTION], *MAPPED) == expected
    assert tokens("question;answer\nWhy?; So.\n", *MAPPED) == expected
    swapped = ["--column", "prompt=completion", "--column", "completion=prompt"]
    assert tokens([{"completion": "Why?", "prompt": " So."}], *swapped) == expected
    chat = [says("user", "a"), says("assistant", "b")]
    chosen = ["--column", "messages=chosen", "--column", "rejected="]
    assert tokens([{"chosen": chat, "rejected": chat}], *chosen) == tokens([{"messages": chat}])


def test_results_keep_the_files_own_names(overspill, text_model, open_engine, tmp_path):
    path = write(tmp_path / "rows.jsonl", [QUESTION])
    (made,) = overspill("generate", text_model, "--input", path, *MAPPED, max_new_tokens=3).rows
    engine = open_engine(text_model, column={"prompt": "question", "completion": "answer"})
    (scored,) = engine.score([path])
    assert made.items() >= QUESTION.items() <= scored.items()
    assert made["token_ids"] == engine.generate("Why?", max_new_tokens=3)[0]["token_ids"]
    assert len(scored["token_ids"]) == len(" So.#")


def test_a_wrong_column_is_refused_with_those_found(refusal, tmp_path):
    for content in ([{"question": "a", "answer": "b"}], "question,answer\na,b\n"):
        path = write(tmp_path / "rows", content)
        assert 'found "question", "answer"' in refusal(data=path)
        assert 'found "question", "answer"' in refusal(data=path, column="prompt=question")
    assert "mean --column prompt=question" in refusal(data=path, column="question=prompt", status=2)
    write(path, [{"text": "raw", "clean": "b"}])
    assert 'no row has the column "claen"; the first has "text", "clean"' in refusal(
        data=path, column="text=claen"
    )


# ---- Held-out rows


def test_held_out_rows_are_those_that_training_never_sees(overspill, on, tmp_path):
    # A row's number of targets is a power of two, so that a total says which rows are in it.
    rows = [{"input_ids": [i] * (2**i + 1)} for i in range(7)]
    random.Random(0).shuffle(rows)
    flags = {
        "num_train_epochs": 1,
        "save_steps": 1,
        "folder": models.folder("llama", max_position_embeddings=128),
    }

    def scores(run):
        return [json.loads(line) for line in (run.output / "eval.jsonl").read_text().splitlines()]

    split = Run(overspill, tmp_path, "split", rows=rows, eval_fraction=0.3, **flags)
    assert f"Holding out {math.ceil(0.3 * 7)} of the 7 rows" in split().stderr
    held_targets = scores(split)[-1]["tokens"]
    held = [row for row in rows if held_targets >> row["input_ids"][0] & 1]
    assert len(held) == 3
    kept = [row for row in rows if row not in held]
    by_hand = Run(overspill, tmp_path, "by-hand", rows=kept, **flags)
    by_hand(eval_data=write(tmp_path / "held.jsonl", held))
    assert (split.bits(), scores(split)[-1]["loss"]) == (
        by_hand.bits(),
        scores(by_hand)[-1]["loss"],
    )

    split.again()
    assert (split.bits(), scores(split)[-1]["tokens"]) == (by_hand.bits(), held_targets)
    assert "--eval-fraction" in split.again(eval_fraction=0.5, status=1).stderr
    assert "no row to train on" in split(eval_fraction=0.9, resume=True, status=1).stderr
    assert "not both" in split(eval_data=tmp_path / "held.jsonl", status=2).stderr

    ranks = Run(on(2), tmp_path, "ranks", rows=rows, eval_fraction=0.3, **flags)
    ranks(seed=7, packing=True)
    assert scores(ranks)[-1]["tokens"] == held_targets
    assert sum(step["tokens"] for step in ranks.log()) == 2**7 - 1 - held_targets


# ---- Showing


def test_show_marks_the_targets(overspill, words):
    chat = [says("user", "a"), says("assistant", "é🙂"), says("user", "b"), says("assistant", "c")]
    text = transformers.AutoTokenizer.from_pretrained(words).apply_chat_template(
        chat, tokenize=False
    )
    marked = re.sub(r"(?<=assistant\n)(.*<\|im_end\|>)", r"⟦\1⟧", text)
    a, b = transformers.AutoTokenizer.from_pretrained(words).convert_tokens_to_ids(["a", "b"])
    rows = [{"messages": chat}, {"input_ids": [a, a], "labels": [a, b]}, {"input_ids": [a]}]
    shown = overspill("tokenize", words, "--show", data="-", input=json_lines(rows)).stdout
    assert shown.partition(", 9 targets\n")[2] == (
        f"{marked}\n\nRow 2: 2 tokens, 1 target\na⟦a→b⟧\n\n"
        "Row 3: 1 token, 0 targets, so it is left out\na\n\n"
    )


def test_a_run_starts_with_its_first_row(overspill, text_model, open_engine, tmp_path):
    row = {"prompt": "p" * 30 + "q" * 30 + "\n", "completion": "yes"}
    said = Run(overspill, tmp_path, folder=text_model, rows=[row], max_steps=1)().stderr
    assert said.splitlines()[0].endswith(f": {'p' * 20} … {'q' * 19}\\n⟦yes#⟧")
    assert open_engine(text_model).show([row]) == [
        f"Row 1: 65 tokens, 4 targets\n{row['prompt']}⟦yes#⟧"
    ]
