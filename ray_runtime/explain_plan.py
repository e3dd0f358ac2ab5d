"""`rr.explain`: the plan that a `Runtime` would start, without starting it."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from control_flow.actors import Actor, EntranceActor, ExitActor, GatherActor, KernelActor, SwitchActor
from control_flow.frontend.blocking import BlockingLine
from control_flow.specs import OpSpec
from ray_runtime.picture import Box, Member, draw
from ray_runtime.pipeline import compile_into
from ray_runtime.plan import Arrow, HostPlan, Plan
from ray_runtime.survey import Survey
from ray_runtime.wording import counted

_KINDS: dict[type, str] = {  # in the order that control reaches them on one line
    EntranceActor: "entrance",
    KernelActor: "kernel",
    SwitchActor: "switch",
    GatherActor: "gather",
    ExitActor: "exit",
}


def explain(program: Any, fuse: bool = True) -> Explanation:
    """The actors, what crosses between them, and each line that makes a blocking call."""
    plan = Plan(fuse)
    compile_into(plan, Survey(fuse), [program])
    return Explanation(plan, program)


class Explanation:
    """Text under `str()`, and a picture in a notebook or from `svg()`."""

    def __init__(self, plan: Plan, root: Any) -> None:
        self.hosts = plan.hosts
        self.blocking: list[BlockingLine] = plan.blocking
        self._name = getattr(root, "name", None) or root.__definition__.name
        starts = (host.index for host in plan.hosts if any(p.name == self._name for p in host.programs))
        self._home = next(starts, 0)

    @cached_property
    def arrows(self) -> list[Arrow]:
        """Those that cross between actors, in program order."""
        hosts = [self.hosts[index] for index in self._called_from(self._home, {})]
        arrows = [arrow for host in hosts for arrow in (*host.arrows, *self._control_arrows(host))]
        return list(dict.fromkeys(arrows))

    @cached_property
    def places(self) -> dict[str, list[HostPlan]]:
        """Each place's actors: the program's own first, then in the order of its calls."""
        places: dict[str, list[HostPlan]] = {}
        for index in self._called_from(self._home, {}) | dict.fromkeys(range(len(self.hosts))):
            places.setdefault(self.hosts[index].place, []).append(self.hosts[index])
        return places

    @cached_property
    def kernels(self) -> list[dict[str, Any]]:
        """For each ONNX kernel: its name, place, back end, why the others declined, and its descriptor."""
        found = {op.definition: place for place, hosts in self.places.items() for host in hosts for op in host.ops}
        return [{"name": d.name, "place": place, **d.describe()} for d, place in found.items() if d.describe]

    def svg(self) -> str:
        boxes = [Box(h.index, h.name, place, self._members(h)) for place, hosts in self.places.items() for h in hosts]
        return draw(self._title(), boxes, self.arrows, list(self._blocking_lines()))

    _repr_svg_ = svg

    def __str__(self) -> str:
        actors = [line for place, hosts in self.places.items() for line in self._place_lines(place, hosts)]
        sections = [[self._title()], actors, list(self._arrow_lines()), list(self._blocking_lines())]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    __repr__ = __str__

    def _title(self) -> str:
        return f"{self._name}: {counted(len(self.hosts), 'actor')} at {counted(len(self.places), 'place')}"

    def _called_from(self, index: int, found: dict[int, None]) -> dict[int, None]:
        found[index] = None
        for arrow in self.hosts[index].arrows:
            if arrow.kind == "call" and arrow.target not in found:
                self._called_from(arrow.target, found)
        return found

    def _control_arrows(self, host: HostPlan) -> Iterator[Arrow]:
        for actors in host.control:
            for id, away in actors.away.items():
                is_exit = isinstance(actors.actors[id], ExitActor)
                yield Arrow(host.index, away, "control", "branch id" if is_exit else "index")
                yield Arrow(away, host.index, "control", "call site" if is_exit else "arm taken")

    def _members(self, host: HostPlan) -> tuple[Member, ...]:
        fused = [actor for actors in host.control for id, actor in actors.actors.items() if id not in actors.away]
        functions = list(dict.fromkeys(function.original.__name__ for function in host.functions))

        def order(actor: Actor) -> tuple[int, bool, int, int]:
            kind = list(_KINDS).index(type(actor))
            return functions.index(actor.line.function), isinstance(actor, ExitActor), actor.line.number, kind

        control = Counter(map(_control_member, [*sorted(fused, key=order), *host.lone_actors.values()]))
        counted = [m if count == 1 else m._replace(name=f"{m.name} ({count})") for m, count in control.items()]
        return (*counted, *map(self._op_member, host.ops))

    def _op_member(self, op: OpSpec) -> Member:
        if kernel := self._kernels_by_name.get(op.definition.name):
            return Member("op", op.name, f"on {kernel['backend']}")
        traits = ["keeps state"] * op.definition.stateful + [f"batch={op.contract.batch}"] * bool(op.contract.batch)
        return Member("op", op.name, ", ".join(traits))

    @cached_property
    def _kernels_by_name(self) -> dict[str, dict[str, Any]]:
        return {kernel["name"]: kernel for kernel in self.kernels}

    def _place_lines(self, place: str, hosts: list[HostPlan]) -> Iterator[str]:
        yield f'place "{place}"'
        for host in hosts:
            members = self._members(host)
            yield f"  actor {host.name}{', a fusion of' if len(members) > 1 else ''}"
            for kind, name, note in members:
                yield f"    {kind} {name}  {note}".rstrip()
                declined = self._kernels_by_name.get(name, {}).get("declined", {})
                yield from (f"      {backend} declined: {why}" for backend, why in declined.items())

    def _arrow_lines(self) -> Iterator[str]:
        ways = [f"{self.hosts[arrow.source].name} -> {self.hosts[arrow.target].name}" for arrow in self.arrows]
        width = max(map(len, ways), default=0)
        yield "arrows that cross" if ways else "nothing crosses between actors"
        yield from (f"  {way:{width}}  {a.kind}: {a.label}" for way, a in zip(ways, self.arrows, strict=True))

    def _blocking_lines(self) -> Iterator[str]:
        for file, number, reason in self.blocking:
            yield f"blocking call at {file}:{number} ({reason}): {linecache.getline(file, number).strip()}"


def _control_member(actor: Actor) -> Member:
    file, number, function = actor.line
    source = linecache.getline(file, number).strip() if isinstance(actor, SwitchActor | GatherActor) else ""
    return Member(_KINDS[type(actor)], f"{function}:{number}", source)
