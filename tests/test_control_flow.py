"""Loops, branches, recursion and ops as values: all compiled to actors, with the direct call's result."""

import functools
import itertools
import random
import sys

import numpy as np
import pytest

import ray_runtime as rr
from control_flow import actors
from simulation import Simulation


@rr.op
def a(x):
    return x + 1


@rr.op
def b(x):
    return x * 2


@rr.op
def add(x, y):
    return x + y


@rr.op
def minus(x, y=1):
    return x - y


@rr.op
def pair(x):
    return x, x + 1


layers = [a, b, minus]
readers = {"a": a, "less": functools.partial(minus, y=3)}


@rr.program
def fib(n):
    if n < 2:
        return n
    return add(fib(minus(n)), fib(minus(n, 2)))


@rr.program
def is_even(n):
    return True if n == 0 else is_odd(minus(n))


@rr.program
def is_odd(n):
    return False if n == 0 else is_even(add(n, -1))


@rr.program
def depth(n):
    return 0 if n == 0 else a(depth(minus(n)))


@rr.program
def until_ten(x):
    while x.sum() < 10:
        x = a(x)
    return x


@rr.program
def doubling(x):
    for _ in range(4):
        x = a(np.concatenate([b(x), x]))
    return x


@rr.program
def state_is_also_captured(x):
    w = x
    for _ in range(3):
        x = add(b(x), w)
    return x, w


@rr.program
def pick(i, x):
    return layers[i](x)


@rr.program
def values(kind, flag, x):
    f = a if flag else b
    g = functools.partial(add, f(x))
    return g(readers[kind](x))


def twice(f, x, *rest, scale=1, **named):
    return f(f(x)) * scale + sum(rest) + len(named)


@rr.program
def helpers(x):
    return twice(a, x) + twice(b, x, a(x), b(x), scale=2, unused=a(x))


def factory(step, times):
    @rr.op
    def shift(x):
        return x + step

    @rr.program
    def repeat(x, extra=times):
        for _ in range(extra):
            x = shift(x)
        return x

    return repeat


made = [factory(1, 2), factory(10, 3)]


@rr.program
def from_factories(x):
    return made[0](x), made[1](x), made[0](x, extra=5)


class Net:
    def __init__(self):
        self.stages = [a, b]

    def __call__(self, x):
        for stage in self.stages:
            x = self.apply(stage, x)
        return x

    def apply(self, stage, x):
        return stage(x)


net = Net()


@rr.program
def through_an_object(x):
    return net(x)


@rr.program
def expressions(x):
    assert a(x) > x, f"{b(x):>4}"
    if ((y := b(x)) > 4 and a(y) < 100) or minus(x) == 0:
        y += a(y)
    first, (second, third), *rest = a(x), pair(y), b(x), 1 < a(x) < b(y)
    table = {a(x): b(x), **{0: a(0)}}
    table[0] += a(second)
    return first, third, rest, table, f"{a(x)!r}-{b(x):03d}", [0, 1, 2, 3][minus(2) : a(2)]


@rr.program
def loops(xs):
    out = []
    for i, (x, y) in enumerate(zip(xs, reversed(xs), strict=True)):
        if a(x) == 2:
            continue
        if b(y) == 0:
            break
        out.append(add(i, x))
    else:
        out.append(a(-5))
    while len(out) > b(2):
        out.pop()
    else:
        out.append(b(7))
    return out


@rr.program
def comprehensions(xs):
    rows = [[add(x, y) * 2 for y in xs if a(y) % 2] for x in xs]
    return rows, {x: pair(x) for x in xs}, {b(x) % 3 for x in xs}, [x for x in [a(x) for x in xs]]


CASES = [
    (fib, (15,)),
    (is_even, (101,)),
    (until_ten, (np.array([2.2, 3.3]),)),
    (until_ten, (np.array([20.0]),)),
    (doubling, (np.arange(3),)),
    (state_is_also_captured, (np.arange(3.0),)),
    *[(pick, (i, 5)) for i in (-3, -1, np.int64(1), True)],
    *[(values, (kind, flag, 5)) for kind in readers for flag in (True, False)],
    (helpers, (3,)),
    (from_factories, (0,)),
    (through_an_object, (3,)),
    *[(expressions, (x,)) for x in (1, 2, 3)],
    *[(loops, (xs,)) for xs in ([], [1, 2, 3], [0, 4, 1], [5, 6, 7, 8, 9, 10])],
    (comprehensions, ([1, 2, 4],)),
]
PROGRAMS = list(dict.fromkeys(program for program, _ in CASES))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_it_is_compiled_whole(program):
    assert rr.explain(program).blocking == []


def test_every_mode_gives_the_direct_calls_result(runtime, mode):
    rt = runtime(*PROGRAMS, mode=mode)
    for program, args in CASES:
        np.testing.assert_equal(rt[program].run(*args), program(*args))


@pytest.mark.parametrize(("program", "args"), CASES, ids=lambda value: getattr(value, "name", ""))
def test_unfused_actors_give_the_direct_calls_result(runtime, program, args):
    np.testing.assert_equal(runtime(program, fuse=False).run(*args), program(*args))


def test_known_answers(runtime):
    rt = runtime(fib, until_ten, doubling)
    assert rt.run(15) == 610
    np.testing.assert_allclose(rt[until_ten].run(np.array([2.2, 3.3])), [5.2, 6.3])
    assert rt[doubling].run(np.arange(3)).shape == (48,)


def test_unfused_each_op_switch_and_exit_is_a_ray_actor(runtime):
    rt = runtime(until_ten, mode="ray", fuse=False, inline_limit=0)
    np.testing.assert_allclose(rt.run(np.array([2.2, 3.3])), [5.2, 6.3])
    assert sorted(actor.name.partition("@")[0] for actor in rt.actors) == ["a", "exit", "statements", "switch"]
    assert len({actor.pid for actor in rt.actors}) == 4
    assert rt.stats()["store_bytes"] > 0 == rt.stats()["inline_bytes"]


@pytest.mark.parametrize("fuse", [True, False])
def test_nested_loops_under_every_placement(fuse):
    for places in itertools.product("pqr", repeat=3):
        step, test = a.on(places[0]), minus.on(places[1])

        @rr.program(place=places[2])
        def nested(x, step=step, test=test):
            for _ in range(2):
                j = 3
                while j:
                    x, j = step(x), test(j)
            return x

        simulation = Simulation(nested, random.Random(0), fuse)
        run = simulation.submit(0)
        simulation.finish()
        assert simulation.outcomes[run] == 6


def test_a_loop_that_never_runs_does_not_return_the_callers_array(runtime, mode):
    x = np.full(5000, 20.0)
    result = runtime(until_ten, mode=mode).run(x)
    result += 1
    assert (x == 20).all()


@pytest.mark.parametrize(("index", "error"), [(3, IndexError), (1.0, TypeError)])
def test_indexing_fails_as_in_python(runtime, index, error):
    with pytest.raises(error, match="list ind"):
        runtime(pick).run(index, 5)


def test_an_unbound_variable_fails_as_in_python(runtime):
    @rr.program
    def unbound(x):
        if b(x):
            y = a(x)
        return b(y)

    with pytest.raises(UnboundLocalError, match="'y'"):
        runtime(unbound).run(0)


def test_recursion_fifty_thousand_deep(runtime):
    assert sys.getrecursionlimit() < 50_000
    assert runtime(depth).run(50_000) == 50_000


def test_runaway_recursion_stops_at_the_stated_limit(runtime):
    @rr.program
    def runaway(n):
        return a(runaway(n + 1))

    rt = runtime(runaway)
    with pytest.raises(RecursionError, match="100,000 nested calls"):
        rt.run(0)
    assert rt[a].run(1) == 2


def test_tail_calls_are_jumps(runtime, monkeypatch):
    monkeypatch.setattr(actors, "MAX_DEPTH", 5)
    assert runtime(is_even).run(1000) is True


def test_recursion_between_placed_programs(runtime):
    @rr.program(place="left")
    def left(n):
        return 1 if n == 0 else right(n - 1) + right(n - 1)

    @rr.program(place="right")
    def right(n):
        return 1 if n == 0 else left(n - 1) + left(n - 1)

    assert runtime(left).run(10) == 1024


def most_frames(program, *args):
    simulation = Simulation(program, random.Random(0))
    run, most = simulation.submit(*args), 0
    while not simulation.advance(50):
        most = max(most, sum(host.live_frames() for host in simulation.hosts))
    return simulation.outcomes[run], most


def test_double_recursion_keeps_its_frames_bounded():
    @rr.program
    def leaves(n):
        return 1 if n == 0 else add(leaves(minus(n)), leaves(minus(n)))

    result, most = most_frames(leaves, 12)
    assert result == 4096
    assert most < 700


def test_a_loop_cannot_run_far_ahead_of_its_ops():
    @rr.program
    def counted(x):
        for _ in range(2000):
            x = minus(a(x))
        return x

    result, most = most_frames(counted, 0)
    assert result == 0
    assert most < 200
