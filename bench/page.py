"""The comparison's figures as a Markdown table and an SVG chart."""

import os
import platform
import re
from html import escape

import peers
from harness import CPU_INFO, HAS_BF16, THREADS

CHART = "performance.svg"
BEGIN, END = "<!-- `make bench` writes from here -->", "<!-- to here -->"
WIDTH, LINE = 900, 20
MET, MISSED, OTHER = "#2a7f62", "#c8553d", "#9aa0a6"


def machine():
    name = re.search(r"model name\s*: (.*)", CPU_INFO)
    level = "AVX-512 BF16" if HAS_BF16 else "AVX2" if "avx2" in CPU_INFO else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{THREADS} cores of {name[1] if name else 'a processor'} with {level}, and {memory:.0f} "
        f"GiB of RAM. Peers: {', '.join(peers.versions())}."
    )


def is_met(figure):
    """None where no target binds."""
    ratio, least, most = figure["ratio"], figure["at_least"], figure["at_most"]
    if ratio is None or not (least or most) or not figure.get("binds", True):
        return None
    return ratio >= least if least else ratio <= most


def table_line(figure):
    ratio = "" if figure["ratio"] is None else f"{figure['ratio']:.2f}"
    least, most = figure["at_least"], figure["at_most"]
    target = f"at least {least}" if least else f"at most {most}" if most else ""
    if not figure.get("binds", True):
        target = f"({target})"
    if is_met(figure) is False:
        ratio = f"**{ratio}**"
    return f"| {figure['job']} | {figure['measured']} | {figure['against']} | {ratio} | {target} |"


def write_table(path, machine, figures):
    head = ["| Job | Measured | Against | Ratio | Target |", "|---|---|---|---|---|"]
    lines = [machine, "", f"![The table as a chart]({CHART})", "", *head, *map(table_line, figures)]
    before, _, rest = path.read_text().partition(BEGIN)
    path.write_text("\n".join([before + BEGIN, "", *lines, "", END + rest.partition(END)[2]]))


def text(x, y, words, anchor="start", weight="normal"):
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} font-weight="{weight}">{escape(str(words))}</text>'


def line(points, colour, width=1):
    places = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{places}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def bars(figures, top, left=560, unit=70):
    yield text(10, top, "Our speed over the other's; the tick is the target", weight="bold")
    for index, figure in enumerate(figures, 1):
        y, length = top + index * LINE, unit * min(max(figure["ratio"], 0), 4)
        colour = {True: MET, False: MISSED, None: OTHER}[is_met(figure)]
        yield text(left - 8, y + 4, f"{figure['job']} / {figure['against'].split(':')[0]}", "end")
        yield line([(left, y), (left + length, y)], colour, 12)
        target = left + unit * figure["at_least"]
        yield line([(target, y - 8), (target, y + 8)], "black")
        yield text(max(left + length, target) + 6, y + 4, f"{figure['ratio']:.2f}")


def curve(figure, left, top, width=360, height=160):
    budgets, rates = figure["budgets"], figure["rates"]
    bottom = top + 30 + height
    points = [
        (left + width * budget / budgets[-1], bottom - height * rate / max(rates))
        for budget, rate in zip(budgets, rates, strict=True)
    ]
    yield text(left, top, figure["job"], weight="bold")
    yield line([(left, top + 20), (left, bottom), (left + width, bottom)], OTHER)
    yield line(points, MET, 2)
    for (x, y), budget, rate in zip(points, budgets, rates, strict=True):
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{MET}"/>'
        yield text(x, y - 8, f"{rate:.3g}", "middle")
        yield text(x, bottom + 16, budget, "middle")
    yield text(left + width / 2, bottom + 36, "tokens/s against --memory in MiB", "middle")


def write_chart(path, figures):
    curves = [each for each in figures if "rates" in each]
    speeds = [each for each in figures if each["ratio"] and each["at_least"] and each not in curves]
    top = (len(speeds) + 4) * LINE
    height = top + (250 if curves else 0)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        *bars(speeds, 1.5 * LINE),
    ]
    for index, figure in enumerate(curves):
        parts += curve(figure, 40 + index * WIDTH / 2, top)
    path.write_text("\n".join([*parts, "</svg>\n"]))
