"""The figures that are speeds, as an SVG chart: a bar for each ratio, and a plot for each curve."""

from collections.abc import Iterator
from html import escape

from bench.support.figure import Figure

WIDTH, LINE, PLOT_HEIGHT = 900, 20, 250
LONGEST_BAR = 4
MET, MISSED, OTHER = "#2a7f62", "#c8553d", "#9aa0a6"


def text(x: float, y: float, words: str, anchor: str = "start", weight: str = "normal") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} font-weight="{weight}">{escape(words.replace("`", ""))}</text>'


def line(points: list[tuple[float, float]], colour: str, width: int = 1) -> str:
    places = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{places}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def bar(figure: Figure, at_least: float, y: float, left: int = 560, unit: int = 70) -> list[str]:
    end, target = (left + unit * min(max(x, 0), LONGEST_BAR) for x in (figure.value, at_least))
    colour = {True: MET, False: MISSED, None: OTHER}[figure.is_met()]
    return [
        text(left - 8, y + 4, f"{figure.what} / {figure.against.split(':')[0]}", "end"),
        line([(left, y), (end, y)], colour, 12),
        line([(target, y - 8), (target, y + 8)], "black"),
        text(max(end, target) + 6, y + 4, f"{figure.value:.{figure.decimals}f}"),
    ]


def plot(title: str, curve: dict[str, float], left: float, top: float) -> Iterator[str]:
    width, height = 360, 160
    bottom = top + 30 + height
    largest, fastest = max(map(int, curve)), max(curve.values())
    points = [
        (left + width * int(budget) / largest, bottom - height * rate / fastest)
        for budget, rate in curve.items()
    ]
    yield text(left, top, title, weight="bold")
    yield line([(left, top + 20), (left, bottom), (left + width, bottom)], OTHER)
    yield line(points, MET, 2)
    for (x, y), (budget, rate) in zip(points, curve.items(), strict=True):
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{MET}"/>'
        yield text(x, y - 8, f"{rate:.3g}", "middle")
        yield text(x, bottom + 16, budget, "middle")
    yield text(left + width / 2, bottom + 36, "tokens/s against --memory in MiB", "middle")


def svg(figures: list[Figure]) -> str:
    y = 1.5 * LINE
    parts = [text(10, y, "Our speed over the other's; the tick is the target", weight="bold")]
    for figure in figures:
        if figure.at_least and not figure.unit and not figure.curve:
            y += LINE
            parts += bar(figure, figure.at_least, y)
    y += 2.5 * LINE
    curves = [(figure.what, figure.curve) for figure in figures if figure.curve]
    for index, (title, curve) in enumerate(curves):
        row, column = divmod(index, 2)
        parts += plot(title, curve, 40 + column * WIDTH / 2, y + row * PLOT_HEIGHT)
    height = y + (len(curves) + 1) // 2 * PLOT_HEIGHT
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height:.0f}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{WIDTH}" height="{height:.0f}" fill="white"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])
