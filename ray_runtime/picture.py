"""Draws a plan as SVG.

The actor that runs the program is a tall box on the left, and the others are stacked on its right. So each arrow
to or from the program is a straight line with a row of its own, and those between other actors go round the far side.
"""

from __future__ import annotations

import html
import itertools
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ray_runtime.plan import Arrow

CHAR, ROW, PAD, LANE = 7.3, 20, 10, 12  # pixels; the font is monospaced, so that text can be measured here
MOST_MEMBERS, MOST_CHARS, FOLD_FROM = 24, 44, 5
INK, FAINT, CONTROL, WARNING = "#1f2933", "#616e7c", "#b45309", "#b91c1c"
ARROWS = {"data": ("#1d4ed8", "none"), "call": (FAINT, "2 3"), "control": (CONTROL, "7 3")}  # colour and dashes
MARKS = {"op": ("■", "#1d4ed8"), "kernel": ("□", FAINT), "switch": ("◆", CONTROL)}  # other control actors: a disc
_PLACE = 'fill="#f1f5f9" stroke="#cbd5e1" stroke-linejoin="round"'


class Member(NamedTuple):
    kind: str
    name: str
    note: str


class Box(NamedTuple):
    """One actor."""

    host: int
    name: str
    place: str
    members: tuple[Member, ...]


def draw(title: str, boxes: list[Box], arrows: list[Arrow], warnings: list[str]) -> str:
    """The first box is the program's, and those of one place are together."""
    arrows = _merged(arrows)
    boxes = _folded(boxes, arrows)
    shown = {box.host for box in boxes}
    return _Picture(title, boxes, [a for a in arrows if {a.source, a.target} <= shown], warnings).svg()


def _merged(arrows: list[Arrow]) -> list[Arrow]:
    labels: dict[tuple[int, int, str], list[str]] = {}
    for arrow in arrows:
        labels.setdefault((arrow.source, arrow.target, arrow.kind), []).append(arrow.label)
    return [Arrow(*way, _clipped(", ".join(names))) for way, names in labels.items()]


def _folded(boxes: list[Box], arrows: list[Arrow]) -> list[Box]:
    """A run of places with the same members and the same arrows is drawn once."""
    places = [box.place for box in boxes]

    def shape(box: Box) -> object:
        outgoing = [(a.target, a.kind, a.label) for a in arrows if a.source == box.host]
        incoming = [(a.source, a.kind, a.label) for a in arrows if a.target == box.host]
        return (box.members, outgoing, incoming) if places.count(box.place) == 1 else box.host

    kept = boxes[:1]
    for alike in (list(run) for _, run in itertools.groupby(boxes[1:], shape)):
        stand_in = alike[0]._replace(place=f"{alike[0].place} … {alike[-1].place} ({len(alike)} alike)")
        kept += alike if len(alike) < FOLD_FROM else [stand_in]
    return kept


class _Picture:
    def __init__(self, title: str, boxes: list[Box], arrows: list[Arrow], warnings: list[str]) -> None:
        self.home, *self.others = boxes
        self.straight = [arrow for arrow in arrows if self.home.host in (arrow.source, arrow.target)]
        self.around = [arrow for arrow in arrows if arrow not in self.straight]
        self.rows: dict[tuple[int, Arrow], float] = {}  # the height at which an arrow meets a box
        self.places: list[str] = []  # drawn behind the rest
        self.parts: list[str] = []
        self.width = 0.0
        self.home_left = 2 * PAD
        self.home_right = self.home_left + _box_width(self.home)
        self.left = self.home_right + _widest(arrow.label for arrow in self.straight) + 6 * PAD
        self.right = self.left + max(map(_box_width, self.others), default=0)
        self._text(PAD, ROW, title, bold=True)
        self.height = self._footer(self._actors(top=ROW + PAD), [a.kind for a in arrows], warnings)
        self._straight_arrows()
        self._arrows_around()

    def svg(self) -> str:
        width, height = round(self.width + PAD), round(self.height)
        return "\n".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
                f'viewBox="0 0 {width} {height}" font-size="12" '
                "font-family=\"Menlo, Consolas, 'DejaVu Sans Mono', monospace\">",
                f'<rect width="{width}" height="{height}" fill="white"/>',  # for dark themes
                *self.places,
                *self.parts,
                "</svg>\n",
            ]
        )

    def _actors(self, top: float) -> float:
        """Returns where they end. The program's place is an L if it has other actors."""
        y, elbow = top, None
        for place, boxes in itertools.groupby(self.others, lambda box: box.place):
            start, y = y, y + ROW + 4
            for box in boxes:
                y = self._other_actor(box, y) + PAD
            if place == self.home.place:
                elbow = y
            else:
                self._place(place, self.left - PAD, start, [(self.right + PAD, y)])
            y += PAD
        bottom = max(y - PAD, top + ROW + 4 + _box_height(self.home) + PAD)
        self._actor(self.home, self.home_left, top + ROW + 4, self.home_right, bottom - PAD)
        corners = [(self.right + PAD, elbow)] if elbow else []
        self._place(self.home.place, PAD, top, [*corners, (self.home_right + PAD, bottom)])
        return bottom

    def _other_actor(self, box: Box, top: float) -> float:
        bottom = top + _box_height(box)
        for side in (self.straight, self.around):
            meeting = [arrow for arrow in side if box.host in (arrow.source, arrow.target)]
            self.rows.update(((box.host, arrow), top + ROW * row - 4) for row, arrow in enumerate(meeting, 1))
            bottom = max(bottom, top + ROW * len(meeting) + 6)
        self._actor(box, self.left, top, self.right, bottom)
        return bottom

    def _place(self, name: str, left: float, top: float, corners: list[tuple[float, float]]) -> None:
        steps = "".join(f"H{x:g}V{y:g}" for x, y in corners)
        self.places.append(f'<path class="place" d="M{left:g} {top:g}{steps}H{left:g}Z" {_PLACE}/>')
        self._text(left + PAD, top + 16, _place_title(name), FAINT)
        self.width = max(self.width, corners[0][0])

    def _actor(self, box: Box, left: float, top: float, right: float, bottom: float) -> None:
        is_control = len(box.members) == 1 and box.members[0].kind != "op"
        fill, stroke = ("#fffbeb", CONTROL) if is_control else ("white", FAINT)
        frame = f'x="{left:g}" y="{top:g}" width="{right - left:g}" height="{bottom - top:g}" rx="6"'
        self.parts.append(f'<rect class="actor" {frame} fill="{fill}" stroke="{stroke}"/>')
        self._text(left + PAD, top + ROW - 2, _actor_title(box), bold=True)
        for row, (mark, colour, words, note) in enumerate(_rows(box), 2):
            y = top + ROW * row - 2
            self._text(left + PAD, y, mark, colour)
            self._text(left + PAD + 2 * CHAR, y, words, colour if colour == CONTROL else INK)
            self._text(left + PAD + 4 * CHAR + _widest([words]), y, note, FAINT)

    def _straight_arrows(self) -> None:
        for arrow in self.straight:
            leaves = arrow.source == self.home.host
            y = self.rows[arrow.target if leaves else arrow.source, arrow]
            ends = [(self.home_right, y), (self.left, y)]
            self._arrow(arrow.kind, ends if leaves else ends[::-1])
            self._text(self.home_right + 3 * PAD, y - 4, arrow.label, ARROWS[arrow.kind][0])

    def _arrows_around(self) -> None:
        """The shortest get the innermost lanes, so that few cross."""
        first_lane = self.right + _widest(arrow.label for arrow in self.around) + 3 * PAD
        spans = {arrow: (self.rows[arrow.source, arrow], self.rows[arrow.target, arrow]) for arrow in self.around}
        taken: list[tuple[int, float, float]] = []
        for arrow, (start, end) in sorted(spans.items(), key=lambda item: abs(item[1][0] - item[1][1])):
            low, high = sorted((start, end))
            busy = {lane for lane, above, below in taken if above <= high and low <= below}
            taken.append((lane := min(set(range(len(busy) + 1)) - busy), low, high))
            x = first_lane + lane * LANE
            self._arrow(arrow.kind, [(self.right, start), (x, start), (x, end), (self.right, end)])
            self._text(self.right + 2 * PAD, start - 4, arrow.label, ARROWS[arrow.kind][0])

    def _footer(self, top: float, kinds: list[str], warnings: list[str]) -> float:
        x, y = float(PAD), top + ROW * bool(kinds)
        for kind in filter(kinds.__contains__, ARROWS):
            self._arrow(kind, [(x, y - 4), (x + 4 * PAD, y - 4)])
            self._text(x + 4.5 * PAD, y, kind, ARROWS[kind][0])
            x += 7 * PAD + _widest([kind])
        for row, warning in enumerate(warnings, 1):
            self._text(PAD, y + ROW * row, _clipped(warning, 4 * MOST_CHARS), WARNING)
        return y + ROW * len(warnings) + PAD

    def _arrow(self, kind: str, points: Sequence[tuple[float, float]]) -> None:
        """It ends level. The head is not a marker, whose id would clash between two pictures on a page."""
        (colour, dashes), (x, y) = ARROWS[kind], points[-1]
        back = 8 if points[-2][0] > x else -8
        line = "L".join(f"{x:g} {y:g}" for x, y in [*points[:-1], (x + back, y)])
        style = f'fill="none" stroke="{colour}" stroke-width="1.4" stroke-dasharray="{dashes}"'
        self.parts.append(f'<path class="{kind}" d="M{line}" {style}/>')
        self.parts.append(f'<path d="M{x:g} {y:g}l{back} -4v8Z" fill="{colour}"/>')
        self.width = max(self.width, *(x for x, _ in points))

    def _text(self, x: float, y: float, text: str, colour: str = INK, bold: bool = False) -> None:
        if text:
            printable = "".join(char if char.isprintable() else " " for char in text)  # XML cannot hold the rest
            weight = ' font-weight="bold"' * bold
            self.parts.append(f'<text x="{x:g}" y="{y:g}" fill="{colour}"{weight}>{html.escape(printable)}</text>')
            self.width = max(self.width, x + _widest([text]))


def _rows(box: Box) -> list[tuple[str, str, str, str]]:
    """Each member's mark, colour, words and note. Where there are too many, kernels are left out first."""
    ranked = sorted(box.members, key=lambda member: (member.kind == "kernel", member.kind != "op"))
    shown = set(ranked[:MOST_MEMBERS])
    rows = [
        (*MARKS.get(kind, ("●", CONTROL)), f"{kind} {_clipped(name)}", _clipped(note, 32))
        for kind, name, note in filter(shown.__contains__, box.members)
    ]
    return rows + [("", FAINT, f"and {len(ranked) - MOST_MEMBERS} more", "")] * (len(ranked) > MOST_MEMBERS)


def _place_title(name: str) -> str:
    return f"place {_clipped(name, 2 * MOST_CHARS)}"


def _actor_title(box: Box) -> str:
    return f"actor {_clipped(box.name)}{' (fused)' * (len(box.members) > 1)}"


def _box_width(box: Box) -> float:
    rows = (f"  {words}  {note}".rstrip() for _, _, words, note in _rows(box))
    return _widest([_actor_title(box), _place_title(box.place), *rows]) + 2 * PAD


def _box_height(box: Box) -> float:
    return ROW * (len(_rows(box)) + 1) + 8


def _widest(texts: Iterable[str]) -> float:
    columns = (sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text) for text in texts)
    return CHAR * max(columns, default=0)


def _clipped(text: str, most: int = MOST_CHARS) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"
