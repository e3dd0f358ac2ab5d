"""`rt.timeline`: gathers every actor's events, and writes them as a trace in Chrome's format."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from control_flow.errors import Line
from control_flow.messages import DRIVER
from ray_runtime.files import check_writable, replacing
from ray_runtime.session import Session
from ray_runtime.tracing import MOST_EVENTS, Event, MailTracer

_PATIENCE, _PATIENCE_AFTER_ERROR = 60, 3  # seconds; an actor that is inside an op answers only after it
_WORDS = {"Done": "result", "Forward": "request", "Token": "control"}
Json = dict[str, Any]


class Track(NamedTuple):
    name: str
    place: str | None  # None for the driver
    node: str
    events: list[Event]


class Flight(NamedTuple):
    """One packet, as its two ends saw it."""

    source: int
    sent: Event
    target: int
    received: Event


@contextlib.contextmanager
def recording(session: Session, path: str | os.PathLike[str]) -> Iterator[None]:
    """The trace is written even if the block fails, since that is when it is wanted most."""
    check_writable(path := Path(path).absolute())
    if session.hotlines.is_tapped:
        raise RuntimeError("this Runtime is already recording a timeline")
    session.hotlines.is_tapped = True
    driver, patience = MailTracer(session.endpoint), _PATIENCE_AFTER_ERROR
    try:
        session.fleet.ask_all("trace", True)
        yield
        patience = _PATIENCE
    finally:
        tracks = {DRIVER: Track("driver", None, session.endpoint.own.node, driver.stop())}
        session.hotlines.is_tapped = False
        tracks |= _collect(session, patience)
        _write(path, Trace(tracks, {route.index: route.name for route in session.plan.routes.values()}))


def _collect(session: Session, patience: float) -> dict[int, Track]:
    answers = {} if session.is_closed else session.fleet.ask_all("trace", False, timeout=patience)
    members = session.fleet.members.values()
    if silent := [member.seat.name for member in members if member not in answers]:
        warnings.warn(f"the timeline lacks actors that were busy or had ended: {', '.join(silent)}", stacklevel=4)
    if full := [member.seat.name for member, events in answers.items() if len(events) == MOST_EVENTS]:
        warnings.warn(f"the timeline has only the last {MOST_EVENTS:,} events of {', '.join(full)}", stacklevel=4)
    return {
        m.index: Track(m.seat.name, m.seat.place, m.address.node if m.address else "", answers.get(m, []))
        for m in members
    }


def _write(path: Path, trace: Trace) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(b'{"displayTimeUnit": "ns", "traceEvents": [')
        for index, record in enumerate(trace.records()):
            file.write((b",\n" if index else b"\n") + msgspec.json.encode(record))
        file.write(b"\n]}\n")


class Trace:
    """A place is a process and an actor is a thread, which gives each actor a track and groups them by place."""

    def __init__(self, tracks: dict[int, Track], op_names: dict[int, str]) -> None:
        self._tracks = tracks
        self._op_names = op_names
        self._flights = list(_pair(tracks))
        self._causes = {id(flight.received): flight.sent.line for flight in self._flights}
        self._shifts = _clock_shifts(tracks, self._flights)
        starts = (event.start + self._shifts[track.node] for track in tracks.values() for event in track.events)
        self._origin = min(starts, default=0)
        pids = {place: pid for pid, place in enumerate(dict.fromkeys(t.place for t in tracks.values()), 1)}
        numbered = enumerate(tracks.items(), len(pids) + 1)  # Perfetto takes a tid that equals a pid for its thread
        self._ids = {host: {"pid": pids[track.place], "tid": tid} for tid, (host, track) in numbered}
        self._source = functools.cache(_source)

    def records(self) -> Iterator[Json]:
        for host, track in self._tracks.items():
            process = "driver" if track.place is None else f"place {track.place}"
            yield {"ph": "M", "name": "process_name", **self._ids[host], "args": {"name": process}}
            yield {"ph": "M", "name": "thread_name", **self._ids[host], "args": {"name": track.name}}
            yield from (self._slice(host, event) for event in sorted(track.events, key=lambda e: (e.start, -e.end)))
        for number, flight in enumerate(self._flights, 1):
            # An arrow's ends attach to the slices around them, so they are just inside those.
            arrow = {"cat": "flow", "name": "message", "id": number}
            yield {"ph": "s", **arrow, **self._at(flight.source, flight.sent.start + 1)}
            yield {"ph": "f", "bp": "e", **arrow, **self._at(flight.target, flight.received.start + 1)}

    def _at(self, host: int, time: int) -> Json:
        return {**self._ids[host], "ts": (time + self._shifts[self._tracks[host].node] - self._origin) / 1000}

    def _slice(self, host: int, event: Event) -> Json:
        name, args = event.name, {"run": event.run, **self._source(event.line or self._causes.get(id(event)))}
        if event.calls > 1:
            args["batch"] = event.calls
        if mail := event.mail:
            name = f"{event.kind} {', '.join(dict.fromkeys(self._word(kind, op) for kind, _, _, op in mail.contents))}"
            args["to" if event.kind == "send" else "from"] = self._tracks[mail.peer].name
            args.update(messages=len(mail.contents), tensor_bytes=mail.tensor_bytes)
        timing = {**self._at(host, event.start), "dur": max(event.end - event.start, 2) / 1000}
        return {"ph": "X", "cat": event.kind, "name": name, **timing, "args": args}

    def _word(self, kind: str, op: int | None) -> str:
        return _WORDS.get(kind, kind.lower()) if op is None else f"call {self._op_names.get(op, 'read')}"


def _source(line: Line | None) -> Json:
    if line is None:
        return {}
    file, number, _ = line
    while (code := linecache.getline(file, number).strip()).startswith("@"):  # a function starts at its decorators
        number += 1
    return {"source": f"{file}:{number}", "code": code}


def _pair(tracks: dict[int, Track]) -> Iterator[Flight]:
    """By content, not by count: a packet may have been in flight when the recording began."""
    mail = [(host, event, event.mail) for host, track in tracks.items() for event in track.events if event.mail]
    sent: defaultdict[object, deque[Event]] = defaultdict(deque)
    for host, event, (peer, contents, _) in mail:
        if event.kind == "send":
            sent[host, peer, contents].append(event)
    for host, event, (peer, contents, _) in mail:
        if event.kind == "receive" and (waiting := sent.get((peer, host, contents))):
            yield Flight(peer, waiting.popleft(), host, event)


def _clock_shifts(tracks: dict[int, Track], flights: list[Flight]) -> dict[str, int]:
    """Nodes' clocks differ. Each is put forward by the least that has no packet arrive before it left."""
    quickest: dict[tuple[str, str], int] = {}
    for flight in flights:
        way, taken = (tracks[flight.source].node, tracks[flight.target].node), flight.received.start - flight.sent.start
        quickest[way] = min(taken, quickest.get(way, taken))
    shifts = dict.fromkeys((track.node for track in tracks.values()), 0)
    for _ in range(len(shifts) - 1):
        for (source, target), taken in quickest.items():
            shifts[target] = max(shifts[target], shifts[source] - taken + 1)
    return shifts
