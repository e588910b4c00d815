"""The benchmarks' framework: what it writes, from made-up results, and two jobs at smoke size."""

import re
import sys

import pytest
from command import ROOT

sys.path.insert(0, str(ROOT))

from bench import compare
from bench.peers.catalog import Peer
from bench.support import harness, machine, pages
from bench.support.figure import Figure, either
from bench.support.job import all_jobs, job

OLD_ROW = "| `steady` | Old | 1 s | a peer | 1.50 | at least 1 |"
MARKERS = "<!-- make bench: {} -->\n<!-- end -->\n"


def made_up(measure, **needs):
    """A job of the table `test_bench`."""
    return job(smoke={"tokens": 1}, **needs)(measure)


def steady(bench, tokens=8):
    """As it
    was."""
    yield Figure("New", f"{tokens} tokens", "a peer", 2, at_least=1)


def changing(bench, tokens=8):
    """Made up."""
    yield Figure("Met", f"{tokens} tokens", "a peer: 7", 1.234, at_least=1.2, headline=True)
    yield Figure("Missed", "3 s", "a tenth", 11.5, at_most=11, decimals=1)
    yield Figure("Absolute", "600 MiB", "", 600, at_most=512, unit=" MiB")
    yield from either(Figure("Far", "", "x", 1.8, 2), Figure("Near", "", "y", 0.77, 0.8))
    yield Figure("Curve", "", "less", 2, 1, curve={"128": 1.5, "512": 3})


@pytest.fixture
def docs(tmp_path):
    """A repository in which `steady` has a figure from another machine."""
    for folder in ("bench", "docs"):
        (tmp_path / folder).mkdir()
    (tmp_path / "README.md").write_text(MARKERS.format("headlines"))
    page = f"{MARKERS.format('machines')}Before.\n{MARKERS.format('test_bench')}After.\n"
    (tmp_path / pages.PAGE).write_text(page)
    (tmp_path / pages.RECORD).write_text("{}")
    old = pages.Result("an old machine", [Figure("Old", "1 s", "a peer", 1.5, at_least=1)])
    pages.write(tmp_path, [made_up(steady)], {"steady": old})
    return tmp_path


def run(root, jobs, *words):
    return compare.main([f"--scratch={root}", *words], jobs, root)


def contents(root):
    return {path: path.read_text() for path in root.rglob("*") if path.is_file()}


def test_a_job_writes_its_figures_and_the_others_keep_theirs(docs):
    assert run(docs, [made_up(changing), made_up(steady)], "--jobs=changing") == 0
    machines, table = (docs / pages.PAGE).read_text().split("Before.\n")
    assert table.splitlines() == [
        "<!-- make bench: test_bench -->",
        "",
        "| Job | What | Measured | Against | Ratio | Target |",
        "|---|---|---|---|---|---|",
        "| `changing` | Met | 8 tokens | a peer: 7 | 1.23 | at least 1.2 |",
        "|  | Missed | 3 s | a tenth | **11.5** | at most 11 |",
        "|  | Absolute | **600 MiB** |  |  | at most 512 MiB |",
        "|  | Far |  | x | 1.80 | (at least 2) |",
        "|  | Near |  | y | **0.77** | at least 0.8 |",
        "|  | Curve |  | less | 2.00 | at least 1 |",
        OLD_ROW,
        "",
        "- `changing`: Made up.",
        "- `steady`: As it was.",
        "",
        "<!-- end -->",
        "After.",
    ]
    assert f"- `changing`: {machine.description()}" in " ".join(machines.split())
    assert "- The other jobs: an old machine" in machines
    headlines = (docs / "README.md").read_text().splitlines()
    assert headlines[4:-2] == ["| Met | 8 tokens | a peer: 7 | 1.23 |"]
    chart = (docs / pages.CHART).read_text()
    assert re.findall(r">(\w+) / ", chart) == ["Met", "Far", "Near", "Old"]
    assert chart.count("<circle") == 2


def test_a_new_file_of_jobs_gets_one_section(docs):
    (docs / pages.PAGE).write_text("# Performance\n")
    for _ in range(2):
        assert run(docs, [made_up(steady), made_up(changing)], "--jobs=none") == 0
    page = (docs / pages.PAGE).read_text()
    assert page.count("\n## The benchmarks' framework") == page.count(OLD_ROW) == 1
    assert "| `changing` |  | not yet measured |" in page


@pytest.mark.parametrize(
    ("words", "needs", "shown"),
    [
        (["--smoke"], {}, "| 1 tokens |"),
        (["--short"], {"short": {"tokens": 4}}, "| 4 tokens |"),
        (["--short", "--jobs=steady"], {}, "skipped: it has no short size"),
        (["--set=tokens=16"], {}, "| 16 tokens |"),
        ([], {"disk_gb": 10**9}, "skipped: it needs 1000000000 GB"),
        ([], {"peers": [Peer("Rival", "rival", "no-such-rival")]}, "skipped: Rival is not"),
        ([], {"peers": [Peer("Rival", "rival", compile=pytest.fail)]}, "skipped: Rival is not"),
    ],
)
def test_only_a_full_run_is_written(docs, capsys, words, needs, shown):
    before = contents(docs)
    assert run(docs, [made_up(steady, **needs)], *words) == 0
    assert shown in capsys.readouterr().out
    assert contents(docs) == before


def test_a_job_that_fails_midway_keeps_its_figures_and_the_next_runs(docs, capsys):
    def steady(bench, tokens=8):
        yield Figure("Half", "", "", 1)
        bench.measure("false")

    assert run(docs, [made_up(steady), made_up(changing)]) == 1
    assert capsys.readouterr().out.endswith("Failed: steady\n")
    page = (docs / pages.PAGE).read_text()
    assert OLD_ROW in page
    assert "| `changing` | Met |" in page


def test_two_builds_take_turns_without_peers(docs, capsys):
    (docs / "overspill").touch()
    turns, seconds = [], iter([1, 2, 2, 3, 1, 4])

    def steady(bench, tokens=8):
        def case():
            turns.append(bench.build)
            return {"seconds": next(seconds)}

        bench.take_turns({"case": case}, {"peer": pytest.fail})
        yield pytest.fail("the job went on to its figures")

    before = contents(docs)
    assert run(docs, [made_up(steady, short={})], "--short", f"--against={docs}") == 0
    assert turns == [harness.BUILD, docs] * 3
    assert re.search(r"case +2.00 \(1.50 to 4.00\) +1 s against 3 s", capsys.readouterr().out)
    assert contents(docs) == before


def test_the_docs_hold_the_recorded_figures():
    """Or a docstring or a table was edited: `make bench BENCH="--jobs none"` writes them again."""
    for path, text in pages.render(ROOT, all_jobs(), pages.read_record(ROOT)).items():
        assert path.read_text() == text, path


def test_sizes_name_the_parameters_of_their_jobs():
    jobs = all_jobs()
    assert len({each.name for each in jobs}) == len(jobs) > 0
    for each in jobs:
        assert set(each.smoke) | set(each.short or {}) <= set(each.full), each.name


@pytest.mark.memory
def test_real_jobs_run_at_smoke_size(docs, capsys):
    before = contents(docs)
    assert run(docs, all_jobs(), "--smoke", "--jobs=generate-budgets,refusals") == 0
    shown = capsys.readouterr().out
    assert re.search(r"toy, decoding at batch 1, by budget \| \S+ to \S+ tokens/s", shown)
    assert re.search(r"The slowest of \d+ refusals", shown)
    assert contents(docs) == before
