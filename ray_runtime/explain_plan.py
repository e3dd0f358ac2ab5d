"""`rr.explain`: the plan that a `Runtime` would start, without starting it."""

from __future__ import annotations

import linecache
from collections import Counter
from typing import Any

from control_flow.actors import Actor, EntranceActor, ExitActor, GatherActor, KernelActor, SwitchActor
from control_flow.frontend.blocking import BlockingLine
from ray_runtime.pipeline import compile_into
from ray_runtime.plan import Arrow, HostPlan, Plan
from ray_runtime.survey import Survey

KINDS: dict[type, str] = {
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
    return Explanation(plan)


class Explanation:
    def __init__(self, plan: Plan) -> None:
        self.hosts = plan.hosts
        self.blocking: list[BlockingLine] = plan.blocking

    @property
    def arrows(self) -> list[Arrow]:
        """Those that cross between actors."""
        arrows = [arrow for host in self.hosts for arrow in host.arrows]
        for host in self.hosts:
            for away in (away for actors in host.control for away in actors.away.values()):
                arrows += [
                    Arrow(host.index, away, "control", "index"),
                    Arrow(away, host.index, "control", "next actor"),
                ]
        return list(dict.fromkeys(arrows))

    @property
    def kernels(self) -> list[dict[str, Any]]:
        """For each ONNX kernel: its name, place, back end, why the others declined, and its descriptor."""
        found = {op.definition: host.place for host in self.hosts for op in host.ops}
        return [{"name": d.name, "place": place, **d.describe()} for d, place in found.items() if d.describe]

    @staticmethod
    def control_actors(host: HostPlan) -> list[Actor]:
        fused = [actor for actors in host.control for id, actor in actors.actors.items() if id not in actors.away]
        return sorted([*fused, *host.lone_actors.values()], key=lambda actor: (actor.line.function, actor.line.number))

    def __str__(self) -> str:
        lines = ["actors"]
        kernels = {kernel["name"]: kernel for kernel in self.kernels}
        for host in self.hosts:
            lines += self._host_lines(host, kernels)
        if arrows := self.arrows:
            lines.append("arrows that cross")
            lines += [
                f"  {self.hosts[a.source].name} -> {self.hosts[a.target].name}  {a.kind}: {a.label}" for a in arrows
            ]
        for file, number, reason in self.blocking:
            lines.append(f"blocking call at {file}:{number} ({reason}): {linecache.getline(file, number).strip()}")
        return "\n".join(lines)

    __repr__ = __str__

    def _host_lines(self, host: HostPlan, kernels: dict[str, dict[str, Any]]) -> list[str]:
        control = self.control_actors(host)
        lines = [f'  {host.name} (place "{host.place}"){", a fusion of" if len(host.ops) + len(control) > 1 else ""}']
        for op in host.ops:
            kernel = kernels.get(op.definition.name)
            lines.append(f"    op {op.name}" + (f" on {kernel['backend']}" if kernel else ""))
            lines += [f"      {name} declined: {why}" for name, why in (kernel["declined"] if kernel else {}).items()]
        counts = Counter(f"    {KINDS[type(actor)]} {actor.line.function}:{actor.line.number}" for actor in control)
        return lines + [line if count == 1 else f"{line} ({count})" for line, count in counts.items()]
