"""A report's plots, as SVG that stands in the page itself. All text in them is escaped."""

import html
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from thinwire._utils.text import printable
from thinwire.study.records import BALANCED, Balance, Curves, Performance, SiteEstimates, with_interval

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's
DASHES = ("none", "6 3", "2 2")  # once the colours are used up
GREY, WIDTH, LINE = "#777", 680, 20  # the last two in pixels: of a plot, and of a line of text
MARKED = 25  # the most times of a curve that get a dot each
LABEL = 30  # characters


class Axis:
    """Maps some values to the pixels from `start` to `end`."""

    def __init__(self, values: Sequence[Any], start: float, end: float, is_log: bool = False) -> None:
        self.start, self.end, self.is_log = start, end, is_log
        known = [self._scaled(value) for value in values if value is not None and math.isfinite(value)]
        self.low, self.high = min(known, default=0.0), max(known, default=1.0)
        if self.high - self.low <= 1e-9 * abs(self.high):
            self.low, self.high = self.low - 0.5, self.high + 0.5

    def __call__(self, value: float) -> float:
        share = (self._scaled(value) - self.low) / (self.high - self.low)
        return round(self.start + min(max(share, 0), 1) * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        """Round values, about five of them."""
        if self.is_log and self.high - self.low > 0.6:
            decades = range(math.floor(self.low), math.ceil(self.high) + 1, math.ceil((self.high - self.low) / 6))
            ticks = [
                factor * 10.0**power
                for power in decades
                for factor in ((1, 2, 5) if self.high - self.low < 2.5 else (1,))
            ]
            if len(ticks := [tick for tick in ticks if self.low <= math.log10(tick) <= self.high]) > 2:
                return ticks
        low, high = (10**self.low, 10**self.high) if self.is_log else (self.low, self.high)
        unit = 10 ** math.floor(math.log10((high - low) / 6))
        step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
        return [step * at for at in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]

    def _scaled(self, value: float) -> float:
        return math.log10(max(value, 1e-300)) if self.is_log else value


class Drawing:
    """Marks, and the SVG that they make."""

    def __init__(self, title: str, height: float) -> None:
        self._title, self._height, self._marks = title, height, list[str]()

    def mark(self, tag: str, content: str = "", **attributes: Any) -> None:
        written = " ".join(f'{name.replace("_", "-")}="{value}"' for name, value in attributes.items())
        self._marks.append(f"<{tag} {written}>{content}</{tag}>")

    def line(self, *points: tuple[float, float], stroke: str = GREY, fill: str = "none", **style: Any) -> None:
        self.mark("polyline", points=" ".join(f"{x},{y}" for x, y in points), stroke=stroke, fill=fill, **style)

    def dot(self, x: float, y: float, colour: str, is_filled: bool = True) -> None:
        self.mark("circle", cx=x, cy=y, r=4, stroke=colour, fill=colour if is_filled else "white")

    def text(self, x: float, y: float, words: str, anchor: str = "start", most: int = 90, **style: Any) -> None:
        short = words if len(words) <= most else words[: most - 1] + "\u2026"
        self.mark("text", escaped(short), x=x, y=y + 4, text_anchor=anchor, **style)

    def x_axis(self, axis: Axis, y: float, label: str) -> None:
        self.line((axis.start, y), (axis.end, y))
        for tick in axis.ticks():
            self.line((axis(tick), y), (axis(tick), y + 4))
            self.text(axis(tick), y + 14, f"{tick:,.6g}", "middle")
        self.text((axis.start + axis.end) / 2, y + 34, label, "middle")

    def y_axis(self, axis: Axis, across: Axis, label: str) -> None:
        for tick in axis.ticks():
            self.line((across.start, axis(tick)), (across.end, axis(tick)), stroke="#e4e4e4")
            self.text(across.start - 8, axis(tick), f"{tick:,.6g}", "end")
        middle = (axis.start + axis.end) / 2
        self.text(12, middle, label, "middle", transform=f"rotate(-90 12 {middle})")

    def __str__(self) -> str:
        opening = f'<svg role="img" viewBox="0 0 {WIDTH} {self._height}" width="{WIDTH}">'
        return f"{opening}<title>{escaped(self._title)}</title>{''.join(self._marks)}</svg>"


def escaped(text: object) -> str:
    return html.escape(printable(str(text)))


def survival_plot(found: Curves) -> str:
    """Points are joined by straight lines, since nothing is known between the times of the grid."""
    drawing = Drawing("Kaplan-Meier curves", 340 + LINE * len(found.curves))
    lowest = min((end for curve in found.curves for end in curve["lower"] if end is not None), default=0)
    x, y = Axis(found.times, 64, WIDTH - 30), Axis([min(math.floor(10 * lowest) / 10, 0.9), 1], 280, 12)
    drawing.y_axis(y, x, "weighted " * bool(found.weights) + "share without the event")
    drawing.x_axis(x, 280, "time")
    for at, curve in enumerate(found.curves):
        colour, dashes = COLOURS[at % len(COLOURS)], DASHES[at // len(COLOURS) % len(DASHES)]
        lower, upper, middle = (
            [(x(time), y(value)) for time, value in zip(found.times, curve[name], strict=True) if value is not None]
            for name in ("lower", "upper", "survival")
        )
        drawing.line(*lower, *upper[::-1], stroke="none", fill=colour, fill_opacity=0.13)
        for point in middle[1:] if len(middle) <= MARKED else ():
            drawing.dot(*point, colour)
        for points in middle, [(64, 340 + LINE * at), (88, 340 + LINE * at)]:
            drawing.line(*points, stroke=colour, stroke_width=2, stroke_dasharray=dashes)
        drawing.text(96, 340 + LINE * at, f"{found.by} = {curve['group']}" if found.by else "all rows")
    return str(drawing)


def balance_plot(found: Balance) -> str:
    """Love's plot."""
    bottom = LINE * (len(found.features) + 1.5)
    drawing = Drawing("Balance before and after weighting", bottom + 46)
    reach = 1.1 * max([2 * BALANCED, *(abs(each or 0) for each in found.smd_before + found.smd_after)])
    x = Axis([-reach, reach], 230, WIDTH - 30)
    for limit in (-BALANCED, 0, BALANCED):
        drawing.line((x(limit), LINE), (x(limit), bottom), stroke_dasharray="3 3" if limit else "none")
    for at, feature in enumerate(found.features):
        drawing.text(215, LINE * (at + 1.7), feature, "end", LABEL)
    for is_after, differences in enumerate((found.smd_before, found.smd_after)):
        colour = COLOURS[1 - is_after]
        drawing.dot(235 + 150 * is_after, 8, colour, bool(is_after))
        drawing.text(245 + 150 * is_after, 8, f"{'after' if is_after else 'before'} weighting")
        for at, difference in enumerate(differences):
            if difference is not None:
                drawing.dot(x(difference), LINE * (at + 1.7), colour, bool(is_after))
    drawing.x_axis(x, bottom, "standardised mean difference")
    return str(drawing)


def forest_plot(found: SiteEstimates, term: dict[str, Any], names: Sequence[str], pooled: Sequence[Any]) -> str:
    """The sites under these `names`, their random-effects summary, and the `pooled` model's estimate and interval."""
    *sites, summary = found.intervals(term)
    lines: list[Any] = [
        *((name, *site[1:]) for name, site in zip(names, sites, strict=True)),
        summary,
        ("pooled rows", *pooled),
    ]
    bottom, neutral = LINE * (len(lines) + 1.5), 1.0 if found.ratio_name else 0.0
    drawing = Drawing(f"Forest plot of {term['term']}", bottom + 46)
    x = Axis([neutral, *(end for line in lines for end in line[1:])], 200, WIDTH - 190, bool(found.ratio_name))
    drawing.text(0, 8, term["term"], font_weight="bold")
    drawing.line((x(neutral), LINE), (x(neutral), bottom), stroke_dasharray="3 3")
    errors = np.array(term["standard_error"], np.float64)
    sizes = 2 + 4 * np.nanmin(errors, initial=np.inf) / errors
    for at, (name, estimate, lower, upper) in enumerate(lines):
        y = LINE * (at + 1.6)
        drawing.text(0, y, name, most=LABEL - 4)
        if estimate is None or not math.isfinite(lower):
            drawing.text(WIDTH, y, "no estimate", "end", fill=GREY)
            continue
        drawing.text(WIDTH, y, with_interval(estimate, lower, upper), "end")
        if at < len(sites):
            size = round(sizes[at], 1)
            drawing.line((x(lower), y), (x(upper), y), stroke="black")
            drawing.mark("rect", x=x(estimate) - size, y=y - size, width=2 * size, height=2 * size, fill=COLOURS[0])
        else:
            corners = (x(lower), y), (x(estimate), y - 6), (x(upper), y), (x(estimate), y + 6)
            drawing.line(*corners, stroke="none", fill=COLOURS[1 + at - len(sites)])
    drawing.x_axis(x, bottom, f"{found.ratio_name or 'coefficient'}, with {100 * found.level:g}% intervals")
    return str(drawing)


def calibration_plot(found: Performance) -> str:
    points = [(group["expected"], group["observed"]) for group in found.calibration]
    low, high = min(map(min, points)), max(map(max, points))
    ends = [low - (high - low) / 10, high + (high - low) / 10]
    drawing, x, y = Drawing("Calibration", 346), Axis(ends, 74, 374), Axis(ends, 300, 10)
    drawing.y_axis(y, x, "observed mean")
    drawing.x_axis(x, 300, "predicted mean")
    drawing.line((x.start, y.start), (x.end, y.end), stroke_dasharray="3 3")
    for expected, observed in points:
        drawing.dot(x(expected), y(observed), COLOURS[0])
    return str(drawing)
