"""What is read through the datasets package. It takes seconds to start, so each start does much."""

import gzip
import io
import json
import re
import shutil
import subprocess
import sys

import datasets
import mock_hub
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from command import errors_in, json_lines, script

MIB = 1 << 20
ROWS = [{"id": i, "text": f"row {i} é\n"} for i in range(600)]


def parquet(rows, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "shards").mkdir()
    (folder / "shards/[a] 1.parquet").write_bytes(parquet(ROWS[:300], row_group_size=70))
    (folder / "shards/[a] 2.jsonl").write_text(json_lines(ROWS[300:]))
    (folder / "no-suffix").write_bytes(parquet(ROWS[:3]))
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(ROWS[3:9]), folder / "rows.arrow")
    splits = {
        "train": datasets.Dataset.from_list(ROWS),
        "test": datasets.Dataset.from_list(ROWS[:2]),
    }
    datasets.DatasetDict(splits).save_to_disk(folder / "saved", num_shards={"train": 3, "test": 1})
    return folder


@pytest.fixture
def hub():
    files = {
        "data/train-00000-of-00002.parquet": parquet(ROWS[:400]),
        "data/train-00001-of-00002.parquet": parquet(ROWS[400:]),
        "data/test-00000-of-00001.parquet": parquet(ROWS[:5]),
    }
    card = {"configs": [{"config_name": name, "data_files": f"{name}.jsonl.gz"} for name in "ab"]}
    configs = {
        "README.md": f"---\n{json.dumps(card)}\n---\n".encode(),
        "a.jsonl.gz": gzip.compress(json_lines(ROWS[:1]).encode()),
        "b.jsonl.gz": gzip.compress(json_lines(ROWS[7:9]).encode()),
    }
    coded = files | {"coded.py": b"open(__import__('os').environ['HF_HOME'] + '/ran', 'w')"}
    hub = mock_hub.DatasetHub({"rows": files, "configs": configs, "coded": coded})
    yield hub
    hub.close()


def test_the_command_of_pip_reads_them_all(python, overspill, text_model, data, hub, tmp_path):
    sources = {
        data / "shards": ROWS,
        data / "no-suffix": ROWS[:3],
        data / "rows.arrow": ROWS[3:9],
        f"{data}/saved:train": ROWS,
        data / "saved/test": ROWS[:2],
        "owner/rows:test": ROWS[:5],
        "owner/rows@main:train[390:410]": ROWS[390:410],
        "owner/configs:b:train": ROWS[7:9],
    }
    words = ["-m", "overspill", "tokenize", text_model, "--data", *sources]
    read = python(*words, env=hub.environment(tmp_path / "home")).rows
    lines = json_lines(row for rows in sources.values() for row in rows)
    assert read == overspill("tokenize", text_model, data="-", input=lines).rows


def test_the_plain_command_names_that_way(overspill, text_model, data):
    for source in (data / "shards", data / "no-suffix", data / "saved", "owner/rows:test"):
        done = overspill("tokenize", text_model, data=source, status=1)
        (error,) = errors_in(done.stderr)
        assert str(source) in error
        assert "pip install '.[datasets]'" in error
        assert not done.stdout
    inside = data / "saved/train/out.jsonl"
    said = overspill("tokenize", text_model, data=f"{data}/saved:train", output=inside, status=2)
    assert "would write among the files of --data" in said.stderr


def test_what_cannot_be_read_whole_is_an_error(overspill, data, hub, tmp_path):
    from overspill import _reader

    whole = parquet(ROWS, write_page_checksum=True, compression="none")
    (tmp_path / "cut.parquet").write_bytes(whole[:-100])
    (tmp_path / "changed.parquet").write_bytes(whole.replace(b"row 300", b"row 3OO"))
    for name in ("cut", "lost"):
        shard = shutil.copytree(data / "saved/train", tmp_path / name) / "data-00001-of-00003.arrow"
        shard.write_bytes(shard.read_bytes()[:-8])  # between two batches
    shard.unlink()
    causes = {
        ("table", tmp_path / "cut.parquet", ""): "the file is truncated",
        ("table", tmp_path / "changed.parquet", ""): "checksum",
        ("saved", tmp_path / "cut", ""): "data-00001-of-00003.arrow: the file is truncated",
        ("saved", tmp_path / "lost", ""): "data-00001-of-00003.arrow",
        ("saved", data / "saved", ""): "several splits; choose among train, test",
        ("hub", "owner/rows", "dev"): 'no split "dev"; choose among train, test',
        ("hub", "owner/configs", "train"): "choose among a, b, as in owner/configs:a:train",
        ("hub", "owner/none", "train"): "doesn't exist",
        ("hub", "owner/coded", "train"): "scripts are no longer supported",
    }
    answers = subprocess.check_output(
        ["sh", "-c", _reader.command()],
        input="".join(f"{part}\0" for request in causes for part in request),
        env=overspill.environment(hub.environment(tmp_path)),
        text=True,
    )
    endings = [line for line in answers.split("\n")[:-1] if line[0] != "{"]
    for ending, cause in zip(endings, causes.values(), strict=True):
        assert re.match(f"error .*{cause}", ending)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("true", "ended before the last row"),
        ("printf '{\"te'; kill -KILL $$", "ended before the last row, by signal 9"),
        ("echo error it is damaged", "it is damaged"),
    ],
)
def test_a_reader_that_stops_gives_no_shorter_dataset(overspill, text_model, data, ending, cause):
    reader, path = f"echo '{json.dumps({'text': 'a'})}'; {ending}", data / "rows.arrow"
    done = overspill("eval", text_model, data=path, dataset_reader=reader, status=1)
    assert re.search(f"{path}: .*{cause}", done.stderr)


def test_python_takes_paths_and_objects(open_engine, text_model, data, tmp_path):
    from overspill import InputError

    chat = {"tags": [{"a": 1}, "mixed"], "picture": {"path": "a.png", "bytes": b"no image"}}
    features = {"text": datasets.Value("string"), "tags": datasets.List(datasets.Json())}
    table = datasets.Dataset.from_list(
        [{"text": "ab"} | chat], datasets.Features(features | {"picture": datasets.Image()})
    )
    table.save_to_disk(tmp_path / "typed")
    table.to_parquet(tmp_path / "typed.parquet")
    engine, saved = open_engine(text_model), datasets.load_from_disk(data / "saved")
    paths = [data / "rows.arrow", tmp_path / "typed", tmp_path / "typed.parquet"]
    *scored, typed, from_parquet = engine.score(paths)
    assert (scored, from_parquet) == (engine.score(ROWS[3:9]), typed)
    assert (typed["tags"], typed["picture"]["path"]) == (chat["tags"], "a.png")
    expected = engine.tokenize(ROWS)
    assert engine.tokenize(saved["train"]) == expected
    assert engine.tokenize(saved["test"].to_iterable_dataset()) == expected[:2]
    with pytest.raises(InputError, match="choose one of the dataset's splits: train, test"):
        engine.tokenize(saved)


@pytest.mark.memory
def test_a_mapped_dataset_does_not_become_resident(python, tmp_path):
    rows = datasets.Dataset.from_dict({"text": ["a" * 4096] * 10240})
    rows.save_to_disk(tmp_path / "saved")
    program = """
        import datasets, resource
        from overspill._rows import json_rows
        rows = datasets.load_from_disk(sys.argv[1])
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
        lines = json_rows(rows, "text")
        next(lines)
        before = resident()
        print(sum(1 for _ in lines), resident() - before)
    """
    done = python(*script(program), tmp_path / "saved", env={"USE_TORCH": 0})
    count, grown = map(int, done.stdout.split())
    assert (count, grown < 10 * MIB) == (10239, True)


def test_a_missing_package_is_named(overspill, text_model, data, tmp_path):
    from overspill import _reader

    (tmp_path / "datasets.py").write_text("raise ModuleNotFoundError")
    reader = f"export PYTHONPATH={tmp_path}:$PYTHONPATH; {_reader.command()}"
    done = overspill("eval", text_model, data=data / "rows.arrow", dataset_reader=reader, status=1)
    assert f"run `{sys.executable} -m pip install 'datasets>=4.2'`" in done.stderr
