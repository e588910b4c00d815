"""The record of each job's latest figures, and the tables in the docs that are written from it.

A page asks for a table with a pair of markers, and all else on it is left alone:

    <!-- make bench: NAME -->
    <!-- end -->

NAME is a file of bench/jobs/, `machines` or `headlines`.
"""

import json
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from bench.support import chart
from bench.support.figure import Figure
from bench.support.job import Job

RECORD, PAGE, CHART = "bench/figures.json", "docs/performance.md", "docs/performance.svg"
LEAD = "quantized"  # the file whose headlines come first
REGION = re.compile(r"^<!-- make bench: (\w+) -->\n.*?^<!-- end -->$", re.DOTALL | re.MULTILINE)
COLUMNS = ["What", "Measured", "Against", "Ratio", "Target"]


class Result(NamedTuple):
    machine: str
    figures: list[Figure]


Record = dict[str, Result]  # by job


def read_record(root: Path) -> Record:
    return {
        name: Result(result["machine"], [Figure(**fields) for fields in result["figures"]])
        for name, result in json.loads((root / RECORD).read_text()).items()
    }


def record_text(record: Record) -> str:
    """A figure a line, without its defaults, so that a change is easy to read."""

    def line(figure: Figure) -> str:
        defaults = Figure._field_defaults.items()
        return "  " + json.dumps(dict(x for x in figure._asdict().items() if x not in defaults))

    results = [
        f'"{name}": {{"machine": {json.dumps(machine)}, "figures": [\n'
        + ",\n".join(map(line, figures))
        + "\n]}"
        for name, (machine, figures) in record.items()
    ]
    return "{\n" + ",\n".join(results) + "\n}\n"


def markdown(columns: list[str], rows: Iterable[list[str]]) -> str:
    head, *lines = [f"| {' | '.join(cells)} |" for cells in [columns, *rows]]
    return "\n".join([head, "|---" * len(columns) + "|", *lines])


def bullet(text: str) -> str:
    return textwrap.fill(
        text, 100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
    )


def table(jobs: list[Job], record: Record) -> str:
    """The jobs' figures, and under them their methods."""
    rows = []
    for job in jobs:
        figures = record[job.name].figures if job.name in record else []
        first, *rest = [each.cells() for each in figures] or [["", "not yet measured", "", "", ""]]
        rows += [[f"`{job.name}`", *first], *(["", *cells] for cells in rest)]
    methods = [bullet(f"`{job.name}`: {job.method}") for job in jobs]
    return "\n".join([markdown(["Job", *COLUMNS], rows), "", *methods])


def machines(record: Record) -> str:
    """The one that ran most jobs comes last, and does not list them."""
    jobs: dict[str, list[str]] = {}
    for name, result in record.items():
        jobs.setdefault(result.machine, []).append(f"`{name}`")
    lines: list[str] = []
    for machine in sorted(jobs, key=lambda machine: len(jobs[machine])):
        rest = "The other jobs" if lines else "All jobs"
        names = ", ".join(jobs[machine]) if len(lines) + 1 < len(jobs) else rest
        lines.append(bullet(f"{names}: {machine}"))
    return "\n".join(lines)


def region(name: str, text: str) -> str:
    return f"<!-- make bench: {name} -->\n\n{text}\n\n<!-- end -->"


def render(root: Path, jobs: list[Job], record: Record) -> dict[Path, str]:
    """What each file should hold. A table that no page asks for gets a section of its own."""
    record = {job.name: record[job.name] for job in jobs if job.name in record}
    figures = [figure for result in record.values() for figure in result.figures]
    titles = {job.table: job.title for job in jobs}
    texts = {name: table([job for job in jobs if job.table == name], record) for name in titles}
    texts["machines"] = machines(record)
    leading = sorted((job for job in jobs if job.name in record), key=lambda x: x.table != LEAD)
    headlines = [x for job in leading for x in record[job.name].figures if x.headline]
    texts["headlines"] = markdown(COLUMNS[:-1], [each.cells()[:-1] for each in headlines])

    files = {path: path.read_text() for path in [root / "README.md", *root.glob("docs/*.md")]}
    placed = {name for text in files.values() for name in REGION.findall(text)}
    if unknown := placed - set(texts):
        raise ValueError(f"the docs ask for a table of no job: {', '.join(sorted(unknown))}")
    for name in (name for name in titles if name not in placed):
        files[root / PAGE] += f"\n## {titles[name]}\n\n{region(name, '')}\n"
    for path, text in files.items():
        files[path] = REGION.sub(lambda found: region(found[1], texts[found[1]]), text)
    return files | {root / CHART: chart.svg(figures), root / RECORD: record_text(record)}


def write(root: Path, jobs: list[Job], results: Record) -> None:
    """Jobs that have no new result keep their figures."""
    for path, text in render(root, jobs, read_record(root) | results).items():
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
