import itertools
import linecache
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import ray_runtime as rr
from everyday_ops import a, b


@rr.op
def c(x):
    return x + 1


experts = [b.on(f"expert{i}") for i in range(30)]


@rr.program(place="home")
def chain(x):
    x = c(x)
    x = a(x)
    x = b(x)
    return x


@rr.program(place="home")
def loop(x, n):
    while x[0] < n:
        x = b(a(x))
    return x


@rr.program(place="home")
def choose(x):
    y = a(x) if x[0] else b(x * 2)
    return c(y)


@rr.program(place="home")
def alias(x):
    y = a(x)
    z = y
    y += 1
    return b(z)


@rr.program
def route(x):
    return c(experts[a(x).argmax()](x))


@rr.program
def guarded(x):
    try:
        return a(x)
    except ValueError:
        return x


def data_arrows(program):
    plan = rr.explain(program)
    names = [host.name for host in plan.hosts]
    return {(names[arrow.source], names[arrow.target]) for arrow in plan.arrows if arrow.kind == "data"}


def drawn(program, fuse=True):
    return ElementTree.fromstring(rr.explain(program, fuse)._repr_svg_())


def texts(picture):
    return [part.text for part in picture if part.tag.endswith("text")]


def of_class(picture, name):
    return [part for part in picture if part.get("class") == name]


def test_places_are_in_program_order():
    assert re.findall(r'^place "(.*)"', str(rr.explain(chain)), re.MULTILINE) == ["home", "c", "a", "b"]


def test_arrows_follow_a_variable_through_rebinding_branches_and_loops():
    assert data_arrows(chain) == {("home", "c"), ("c", "a"), ("a", "b"), ("b", "home")}
    assert data_arrows(choose) == {("home", "a"), ("home", "b"), ("a", "c"), ("b", "c"), ("c", "home")}
    assert data_arrows(alias) == {("home", "a"), ("a", "home"), ("home", "b"), ("b", "home")}
    assert data_arrows(loop) == {("home", "a"), ("a", "b"), ("b", "a"), ("b", "home")}


@pytest.mark.parametrize("fuse", [True, False])
def test_the_actors_are_those_that_a_runtime_starts(runtime, fuse):
    listed = re.findall(r"^  actor ([^,\n]*)", str(rr.explain(loop, fuse)), re.MULTILINE)
    rt = runtime(loop, fuse=fuse)
    assert sorted(listed) == sorted(actor.name for actor in rt.actors)
    assert len(of_class(drawn(loop, fuse), "actor")) == len(listed)
    assert rt.run(np.zeros(1), 2) == 2


def test_control_actors_show_their_lines_and_arrows():
    assert re.search(r"switch loop:\d+  while x\[0\] < n:", str(rr.explain(loop)))
    assert "control:" not in str(rr.explain(loop)) and not of_class(drawn(loop), "control")
    assert re.search(r"statements@home -> switch@loop:\d+ +control: index", str(rr.explain(loop, fuse=False)))
    assert len(of_class(drawn(loop, fuse=False), "control")) == 4 + 1  # and the legend's


def test_blocking_calls_are_named_only_where_there_are_some():
    assert "blocking" not in str(rr.explain(loop)) and not rr.explain(loop).blocking
    line = f"blocking call at {__file__}:{rr.explain(guarded).blocking[0].number} (in a try statement): return a(x)"
    assert line in str(rr.explain(guarded))
    assert any(text.startswith("blocking call at") for text in texts(drawn(guarded)))


def test_blocking_calls_are_named_in_constructors_properties_and_operators(runtime):
    class Boxed:
        def __init__(self, x):
            self.x = a(x)

        def opened(self):
            return b(self.x)

    class Layer:
        def __init__(self):
            self.op, self.made = c, a(0)

        def __matmul__(self, x):
            return self.op(x)

        @property
        def bias(self):
            return b(0)

        @property
        def unused(self):
            return b(1)

    layer = Layer()

    @rr.program
    def program(x):
        return layer @ Boxed(x).opened() + layer.bias

    assert [(linecache.getline(file, number).strip(), why) for file, number, why in rr.explain(program).blocking] == [
        ("self.x = a(x)", "in a constructor"),
        ("return b(self.x)", "in a method of an object that the program makes"),
        ("return self.op(x)", "in an operator"),
        ("return b(0)", "in a property"),
    ]
    assert runtime(program).run(0) == 3


def test_an_op_or_an_instance_alone():
    class Counter:
        def add(self): ...

    assert str(rr.explain(a)).startswith("a: 1 actor at 1 place")
    assert "op Counter.add" in texts(drawn(rr.op(Counter)()))


def test_users_names_stay_text():
    name = '<script>&"\x00名'
    assert f"place {name}".replace("\x00", " ") in texts(drawn(a.on(name)))


def test_places_that_are_alike_are_drawn_once_and_all_listed():
    assert "place expert0 … expert29 (30 alike)" in texts(drawn(route))
    assert len(of_class(drawn(route), "place")) == 3
    assert str(rr.explain(route)).count("actor expert") == 30


@pytest.mark.parametrize("program", [chain, loop, choose, route])
@pytest.mark.parametrize("fuse", [True, False])
def test_boxes_are_apart_and_inside_the_picture(program, fuse):
    picture = drawn(program, fuse)
    boxes = [[float(box.get(key)) for key in ("x", "y", "width", "height")] for box in of_class(picture, "actor")]
    assert all(x + w < int(picture.get("width")) and y + h < int(picture.get("height")) for x, y, w, h in boxes)
    for (x, y, _, h), (x2, y2, w2, _) in itertools.combinations(boxes, 2):
        assert x2 + w2 < x or y + h < y2
