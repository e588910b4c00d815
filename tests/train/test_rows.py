"""Files of rows as people save them, and the datasets that are made of them."""

import csv
import gzip
import io
import json
import lzma
import os
import random
import subprocess

import chats
import pytest
import transformers
from chats import says
from command import json_lines

pytestmark = pytest.mark.quick

MIB = 1 << 20
ROWS = [
    {"prompt": 'One, "two"; é', "completion": " three\n\nfour\t"},
    {"messages": [says("user", "a,b"), says("assistant", '"c"')]},
    {"text": "[1, 2]"},
    {"input_ids": [3, 4, 5], "labels": [-100, 4, 5]},
    {"instruction": "do", "input": "", "output": "007"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    chats.write_tokenizer(folder, chats.TEMPLATES["smollm2"], bos=True)
    return folder


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def facts(result):
    return json.loads(result.stderr.splitlines()[-1])


def table(rename=str, **dialect):
    names = list(dict.fromkeys(name for row in ROWS for name in row))
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n"} | dialect)
    writer.writerow(["", *map(rename, names), "note"])
    for index, row in enumerate(ROWS):
        cells = [row.get(name, "") for name in names]
        writer.writerow([index, *(c if isinstance(c, str) else json.dumps(c) for c in cells), "x"])
    return text.getvalue()


def from_windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


SPELLINGS = {
    "windows.jsonl": from_windows(json_lines(ROWS)),
    "gaps.jsonl": "\n \n" + json_lines(ROWS).replace("\n", " \n\t\n").rstrip(),
    "capitals.jsonl": json_lines({k.upper(): v for k, v in r.items()} | {"id": {}} for r in ROWS),
    "lines.json": json_lines(ROWS),
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "indented.json": from_windows(json.dumps(ROWS, indent=2)),
    "from-jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "plain.csv": table(),
    "windows.CSV": from_windows(table(lambda name: f" {name.title()} ") + "\n,,,\n"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL, lineterminator="\r"),
    "semicolons.csv": table(delimiter=";"),
    "excel.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_give_the_same_tokens(tokenize, model, save, name):
    clean = tokenize(model, ROWS).rows
    assert len(clean) == len(ROWS)
    assert tokenize(model, save(name, SPELLINGS[name])).rows == clean
    assert tokenize(model, SPELLINGS[name]).rows == clean  # through standard input


def test_a_space_after_each_comma_is_not_text(tokenize, model):
    expected = tokenize(model, [{"prompt": "a", "completion": c} for c in ("b", " c,")]).rows
    assert tokenize(model, 'prompt, completion\na, b\na, " c,"\n').rows == expected
    assert tokenize(model, 'prompt,completion\na,b\na," c,"\n').rows == expected


def test_ids_may_be_whole_numbers_with_a_point(tokenize, model):
    row = {"input_ids": [5, 6], "labels": [-100, 6]}
    assert tokenize(model, '{"input_ids": [5.0, 6.0], "labels": [-100.0, 6.0]}').rows == [row]


GOOD = '{"text": "a"}'
FAULTS = {
    "open.jsonl": (f'{GOOD}\n\n{{"text": "b"\n{GOOD}\n', ":3: invalid JSON"),
    "two.jsonl": (f"{GOOD}\n{GOOD} {GOOD}\n", ":2: invalid JSON"),
    "null.jsonl": (f"{GOOD}\nnull\n", ":2: a row must be a JSON object"),
    "latin.jsonl": (
        f'{GOOD}\n{{"text": "é"}}'.encode("latin-1"),
        ":2: invalid JSON: the text is not UTF-8",
    ),
    "deep.jsonl": ('{"a":' + "[" * 9999, ":1: invalid JSON: nesting too deep"),
    "cut.json": (f"[\n{GOOD},\n{GOOD}", ":3: invalid JSON"),
    "comma.json": (f"[\n{GOOD}\n{GOOD}]", ":3: invalid JSON: expected ','"),
    "last.json": (f"[{GOOD},\n]", ":2: invalid JSON: a comma follows the last item"),
    "commas.jsonl": (f"{GOOD},\n{GOOD}", ":1: invalid JSON: a comma follows the last item"),
    "comment.jsonl": (f"// rows\n{GOOD}", ":1: invalid JSON: comments are not allowed"),
    "fence.jsonl": (f"```json\n{GOOD}\n```", ":1: invalid JSON: remove the Markdown fence"),
    "python.jsonl": ("{'text': 'a'}", ":1: invalid JSON: strings need double quotes"),
    "more.json": (f"[{GOOD}]\n[{GOOD}]", ":2: invalid JSON: text follows"),
    "strings.json": ('[\n"a"]', ":2: a row must be a JSON object"),
    "wide.csv": ('text\n"a\nb"\nc,d\n', ":4: the row has 2 cells and the header has 1"),
    "narrow.csv": ("prompt,completion\na\n", ":2: the row has 1 cells and the header has 2"),
    "quote.csv": ('text\na\n"b\nc\n', ":3: a quoted cell is never closed"),
    "stray.csv": ('text\n"a" b\n', ":2: text follows a closing quote"),
    "twice.csv": ("text,Text\na,b\n", ':1: the header names the column "Text" twice'),
    "headless.csv": ("a,b\n", ":1: expected a JSON row, or a CSV header"),
    "latin.csv": ("text\na\né\n".encode("latin-1"), ":3: the text is not UTF-8"),
    "latin.txt": (("word\n" * 9000 + "é").encode("latin-1"), ":9001: the text is not UTF-8"),
    "data.parquet": (b"PAR1\x15\x04", ": Parquet and Arrow files are read only by"),
    "data.arrow": (b"\xff\xff\xff\xff\x10", ": Parquet and Arrow files are read only by"),
    "rows.jsonl.gz": (gzip.compress(f"{GOOD}\n[]".encode()), ":2: a row must be a JSON object"),
    "rows.jsonl.xz": (lzma.compress(GOOD.encode()), ": xz files are not read; unpack"),
    "wide.txt": ("a".encode("utf-16"), ": UTF-16 files are not read; save it as UTF-8"),
    "empty.jsonl": ("\n", ": there are no rows"),
    "questions.jsonl": (json_lines([chats.CONVERSATIONS["question"]]), ": no row has a target"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_line(tokenize, model, save, name):
    content, message = FAULTS[name]
    assert name + message in tokenize(model, save(name, content), mode="stored", status=1).stderr


def test_a_folder_without_rows_is_refused(tokenize, model, tmp_path):
    assert "has no file of rows" in tokenize(model, tmp_path, status=1).stderr


def test_a_text_file_has_a_prompt_on_each_line(tokenize, model, save):
    path = save("prompts.txt", from_windows('{"a"} \n\n  \n b'))
    expected = tokenize(model, [{"prompt": '{"a"} '}, {"prompt": " b"}], mode="prompts").rows
    assert tokenize(model, path, mode="prompts").rows == expected


def prose(words, seed=0):
    choices = ["one ", "two ", "three, ", "four.\n", "\n", "  ", "None at all. "]
    return "".join(random.Random(seed).choices(choices, k=words))


@pytest.mark.parametrize("write", [chats.write_tokenizer, chats.write_word_tokenizer])
@pytest.mark.parametrize("text", [prose(20000), "?" * 40000], ids=["prose", "unbroken"])
def test_running_text_loses_no_token(tokenize, tmp_path, save, write, text):
    tokenizer = write(tmp_path)
    ids = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    rows = tokenize(tmp_path, save("book.txt", from_windows(text)), max_length=1000).rows
    assert [row["input_ids"] for row in rows] == [
        ids[i : i + 1000] for i in range(0, len(ids), 1000)
    ]
    assert all(row["labels"] == row["input_ids"] for row in rows)


def test_running_text_is_not_cut_inside_a_character(tokenize, model, save):
    rows = tokenize(model, save("book.txt", "世🙂" * 9000), max_length=10**6).rows
    assert (
        transformers.AutoTokenizer.from_pretrained(model).decode(rows[0]["input_ids"][1:-1])
        == "世🙂" * 9000
    )


def test_long_rows_are_cut_and_rows_without_targets_left_out(tokenize, model):
    rows = [{"text": "ab"}, {"text": prose(9000)}, {"prompt": "p" * 50, "completion": "c"}]
    whole = tokenize(model, rows, max_length=10**6).rows
    result = tokenize(model, rows, mode="stored", max_length=20)
    assert result.rows == [whole[0], {key: ids[:20] for key, ids in whole[1].items()}]
    assert "2 rows were cut to --max-length 20 (first at line 2)" in result.stderr
    assert "1 row has no target tokens" in result.stderr
    assert "(first at line 3)" in result.stderr
    assert (
        facts(result).items() >= {"rows": 2, "longest_row": 20, "tokens": 24, "targets": 22}.items()
    )


def many_rows(count):
    for index in range(count):
        text = prose(8000 if index == 77 else index % 40, seed=index)
        yield {"text": text} if index % 3 else {"instruction": text, "output": str(index)}


def test_budget_threads_and_storage_change_nothing(tokenize, model, save):
    path = save("rows.jsonl", json_lines(many_rows(3000)))
    ample = tokenize(model, path, max_length=10**5, memory=1000 * MIB, threads=4)
    least = facts(ample)["minimum"]
    for memory, threads in [(least, 4), (30 * MIB, 3), (1000 * MIB, 1)]:
        other = tokenize(model, path, "stored", 10**5, memory, threads)
        assert (other.stdout, facts(other)) == (ample.stdout, facts(ample))
    refused = tokenize(model, path, max_length=10**5, memory=least - 1, status=1)
    assert ":78: tokenizing this row takes" in refused.stderr
    assert facts(refused)["minimum"] == least


def test_the_hash_follows_the_content(tokenize, model):
    lists = [[[1, 2], [3, 4]], [[3, 4], [1, 2]], [[1, 2, 3, 4]], [[1, 2], [3, 5]]]
    results = [tokenize(model, [{"input_ids": ids} for ids in rows]) for rows in lists]
    assert len({facts(result)["hash"] for result in results}) == len(lists)


COSTLY = {
    "objects": {"unused": [{}] * 30000},
    "arrays": {"unused": [[0.5]] * 50000},
    "keys": {"unused": dict.fromkeys(range(90000), "")},
    "text": {"unused": "a" * 5 * MIB},
    "turns": {"messages": [says("user", "a"), says("assistant", "b")] * 2000},
    "escapes": {
        "messages": [says("function_call", {"name": "f", "arguments": {"a": "b\n" * 50000}})]
    },
    "forms": {"messages": [says("user", chats.parts("a", "b")), says("assistant", "c")] * 1000},
    "tokens": {"prompt": "?" * 400_000, "completion": "a"},
}


@pytest.mark.memory
@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_row_stays_within_its_minimum(tokenize, tmp_path, save, name):
    model = tmp_path / "model"
    chats.write_tokenizer(model, chats.TEMPLATES["qwen2_5"])
    path = save("rows.jsonl", json_lines([{"text": "a"} | COSTLY[name]] * 3))
    idle = tokenize(model, [{"text": "a"}]).peak_bytes
    least = facts(tokenize(model, path, max_length=10**6, memory=1000 * MIB))["minimum"]
    assert tokenize(model, path, "stream", 10**6, least).peak_bytes < idle + least
    refused = tokenize(model, path, "stream", 10**6, 4 * MIB, status=1)
    assert "raise --memory" in refused.stderr
    assert refused.peak_bytes < idle + 4 * MIB


@pytest.mark.memory
def test_memory_does_not_grow_with_the_file(tokenize, model, save):
    rows = json_lines({"text": prose(60, seed)} for seed in range(5000))
    small, large = (
        tokenize(model, save("rows.jsonl", rows * times), "stored", 40, 16 * MIB).peak_bytes
        for times in (1, 10)
    )
    assert large < small + MIB


def test_a_large_file_leaves_the_page_cache(tokenize, model, build):
    path = build / f"rows-{os.getpid()}.jsonl"  # not under /tmp, which may be RAM
    try:
        with path.open("w") as file:
            file.write(json_lines([{"text": "a", "unused": "b" * 100_000}] * 200))
            file.flush()
            os.fsync(file.fileno())
        tokenize(model, path)
        cached = subprocess.check_output(["fincore", "-nbo", "RES", path])
        assert int(cached) < 4 * MIB
    finally:
        path.unlink()
