"""One heap, blocking calls and the order of effects: Python as people write it."""

import collections
import contextlib
import functools
import itertools
import linecache
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import optimize

import ray_runtime as rr


@rr.op
def a(x):
    if np.any(x < 0):
        raise ValueError("negative")
    return x + 1


@rr.op
def b(x):
    return x * 2


@rr.op
class Store:
    def __init__(self):
        self.w = np.zeros(2)
        self.log = []

    def write(self, x):
        self.log.append(x)
        return len(self.log)

    def read(self):
        return self.log

    def pull(self):
        return self.w

    def push(self, g):
        self.w += g


store = Store()


@rr.program
def alias(x):
    y = a(x)
    z = y
    z[0] = 9
    return b(y)


@rr.program
def view(x):
    y = b(a(x))
    row = y[:1]
    row += 100
    return a(y)


@rr.program
def list_alias(x):
    o = []
    p = o
    p.append(a(x))
    return o


@rr.program
def late_closure(x):
    g = lambda: y  # noqa: E731
    y = a(x)
    return g()


@rr.program
def changed_after_the_call(x):
    x = x + 0
    first = b(a(x))
    x += 1
    return first, b(x)


@rr.program
def appends(out, x):
    out.append(b(x))


@rr.program
def shares_its_list(x):
    out = [a(x)]
    appends(out, x)
    return out


placed_appends = appends.on("elsewhere")


@rr.program
def lends_its_list(x):
    out = [a(x)]
    placed_appends(out, x)
    return out


@rr.program
def recovers(x):
    try:
        y = a(-x)
    except ValueError as error:
        y = b(x) + len(str(error))
    finally:
        z = b(x)
    return y, z


@rr.program
def recovers_from_a_program(x):
    for attempt in (-x, x):
        try:
            return alias(attempt)
        except ValueError:
            continue


@rr.program
def constructs(x):
    total = 0

    def count(v):
        nonlocal total
        total = total + b(v)

    with contextlib.suppress(ValueError), np.errstate(all="ignore"):
        count(a(x))
        a(-x)
    match len(x):
        case 2 if a(1):
            count(x)
    return total, sorted([3, 1, 2], key=lambda v: -b(v)), sum(a(v) for v in x), list(map(b, x))


def numbers(n):
    for i in range(n):
        yield a(i)


@rr.program
def consumes_a_generator(x):
    return [b(v) for v in numbers(len(x))]


def buffers(n):
    buffer = np.zeros(5000)
    for i in range(n):
        buffer[:] = i
        yield buffer


@rr.program
def reused_buffer(x):
    return [b(buffer).sum() for _, buffer in enumerate(buffers(len(x) + 1))]


@rr.program
def scipy_callback(x):
    return optimize.brentq(lambda v: b(v) - x[0], 0, 10)


@rr.program
def random_numbers(x):
    rng = np.random.default_rng(0)
    return [b(rng.normal()) for _ in x]


sourceless = {"a": a, "b": b}
exec("def chain(x):\n    return b(a(x))", sourceless)
no_source = rr.program(sourceless["chain"])

BLOCKING = [recovers, recovers_from_a_program, constructs, consumes_a_generator, scipy_callback, no_source]
COMPILED = [alias, view, list_alias, late_closure, changed_after_the_call, shares_its_list, lends_its_list]
COMPILED += [reused_buffer, random_numbers]


def test_every_mode_gives_the_direct_calls_result(runtime, mode):
    rt = runtime(*COMPILED, *BLOCKING, mode=mode)
    for program in COMPILED + BLOCKING:
        for x in (np.array([1.0, 2.0]), np.arange(1.0, 4000.0)[: 4000 if program in COMPILED[:7] else 3]):
            np.testing.assert_equal(rt[program].run(x), program(x.copy()), err_msg=program.name)


def test_known_answers(runtime):
    rt, x = runtime(*COMPILED, recovers), np.array([1.0, 2.0])
    assert rt[alias].run(x).tolist() == [18, 6]
    assert len(rt[list_alias].run(x)) == len(rt[lends_its_list].run(x)) == 1
    assert len(rt[shares_its_list].run(x)) == 2
    assert rt[recovers].run(x)[0].tolist() == [10, 12]


@pytest.mark.parametrize("program", COMPILED + BLOCKING, ids=lambda program: program.name)
def test_explain_names_blocking_lines_and_no_others(program):
    assert bool(rr.explain(program).blocking) == (program in BLOCKING)


def test_explain_names_each_blocking_line():
    lines = [linecache.getline(line.file, line.number).strip() for line in rr.explain(recovers).blocking]
    assert lines == ["y = a(-x)", "y = b(x) + len(str(error))", "z = b(x)"]


def test_helpers_and_callbacks_reach_the_one_instance(runtime, mode):
    def helper(x):
        return store.write(x)

    @rr.program
    def program():
        b(helper(-1.0))
        return optimize.brentq(lambda v: store.write(v) * 0 + v - 1, 0, 3)

    rt = runtime(program, mode=mode)
    assert rt.run() == pytest.approx(1)
    assert rt[store.read].run()[:3] == [-1, 0, 3]


@pytest.mark.parametrize("discards", [True, False])
def test_nothing_is_written_after_a_failure(runtime, discards):
    @rr.program
    def guarded(x):
        a(x)
        store.write(x)

    @rr.program
    def ordered(x):
        y = b(a(x))
        return store.write(x), y

    rt = runtime(guarded if discards else ordered)
    with pytest.raises(ValueError, match="negative"):
        rt.run(-1)
    assert rt[store.read].run() == []


def test_an_earlier_calls_error_is_not_caught_by_a_later_try(runtime):
    @rr.program
    def program(x):
        y = a(b(x))
        try:
            return y + 1
        except ValueError:
            return "caught"

    with pytest.raises(ValueError, match="negative"):
        runtime(program).run(-1)


def test_nothing_runs_past_a_short_circuit(runtime):
    @rr.program
    def program(xs):
        return b(1) or store.write("costly"), any(store.write(v) > 1 for v in xs)

    rt = runtime(program)
    assert rt.run([7, 8, 9]) == (2, True)
    assert rt[store.read].run() == [7, 8]


def test_a_result_does_not_follow_the_ops_state(runtime, mode):
    @rr.program
    def step(g):
        w = store.pull()
        store.push(g)
        return w

    rt = runtime(step, mode=mode)
    assert [rt.run(np.ones(2)).tolist() for _ in range(2)] == [[0, 0], [1, 1]]


@pytest.mark.parametrize("size", [2, 5000])
def test_state_does_not_follow_the_argument(runtime, size):
    local = Store()

    @rr.program
    def program(x):
        local.write(x)
        x += 1
        return local.read()[-1].max()

    assert runtime(program).run(np.zeros(size)) == program(np.zeros(size)) == 0


def test_a_random_generator_must_be_declared(runtime):
    def draw(rng):
        return rng.random(), rng

    undeclared, declared = rr.op(draw), rr.op(draw, writes="rng")

    @rr.program
    def twice(declares):
        rng = np.random.default_rng(0)
        first, rng = (declared if declares else undeclared)(rng)
        return first, declared(rng)[0]

    rt = runtime(twice)
    assert rt.run(True) == twice(True) == tuple(np.random.default_rng(0).random(2))
    for call in (rt.run, twice):
        with pytest.raises(ValueError, match='writes="rng"'):
            call(False)


def test_an_op_may_be_a_runs_argument(runtime, mode):
    @rr.op
    def stranger(x):
        return x - 5

    @rr.program
    def apply(f, x):
        return b(f(x)), f

    rt = runtime(apply, a, mode=mode)
    assert rt.run(a, 1) == (4, a)
    assert rt.run(stranger, 1) == (-8, stranger)
    assert rt.run(functools.partial(stranger), 6)[0] == 2
    assert sorted(actor.place for actor in rt.actors) == ["a", "b", "stranger"]
    assert "f" in rr.explain(apply).blocking[0].reason


def test_inside_an_op_a_function_op_is_plain_and_a_class_op_is_an_error(runtime):
    @rr.op
    def outer(x, f=a):
        return f(b(x)) if x else store.write(x)

    @rr.program
    def program(x):
        return outer(x), outer(x, b)

    rt = runtime(program)
    assert rt.run(3) == program(3) == (7, 12)
    assert "a" not in [actor.place for actor in rt.actors]
    with pytest.raises(RuntimeError, match=r"class op `Store\.write` was called inside an op"):
        rt.run(0)


def test_an_op_never_runs_on_a_programs_own_thread(runtime):
    @rr.program
    def program(xs):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(b, xs))

    with pytest.raises(RuntimeError, match="called from a thread"):
        runtime(program).run([1, 2])


def test_a_suspended_statement_does_not_hold_up_other_runs(runtime, tmp_path):
    @rr.op
    def wait_for(path):
        while not path.exists():
            threading.Event().wait(0.005)

    @rr.program
    def program(path):
        y = b(1)
        if path:
            with contextlib.suppress(KeyError):
                wait_for(path)
        return y

    rt = runtime(program)
    suspended = rt.submit(tmp_path / "go")
    assert rt.run(None) == 2
    assert not suspended.done()
    (tmp_path / "go").touch()
    assert suspended.result() == 2


def test_print_and_logging_reach_the_driver(runtime, mode, capsys, caplog):
    @rr.op
    def noisy(x):
        print("in the op", x)
        logging.getLogger("mine").info("logged %d", x)
        return x

    @rr.program
    def program(x):
        print("in the program", b(x))
        return noisy(x)

    with caplog.at_level(logging.INFO, "mine"):
        runtime(program, mode=mode).run(4)
    assert sorted(capsys.readouterr().out.splitlines()) == ["in the op 4", "in the program 8"]
    assert [record.getMessage() for record in caplog.records if record.name == "mine"] == ["logged 4"]


def test_globals_are_copied_when_the_runtime_starts(runtime, mode):
    weights = np.ones(5000)

    @rr.op
    def scale(x):
        return x * weights[0]

    @rr.program
    def program(x):
        return scale(x) + b(weights)[0]

    rt = runtime(program, mode=mode)
    weights[:] = 100
    assert rt.run(1) == 3


history = []
counter = 0


def changes_a_name(x):
    global counter
    counter += a(x)


def changes_a_list(x):
    history.append(a(x))


def changes_an_item(x):
    history[0] = a(x)


@pytest.mark.parametrize("function", [changes_a_name, changes_a_list, changes_an_item])
def test_changing_a_global_is_refused(function):
    with pytest.raises(rr.CompileError, match=r"test_natural_python\.py:\d+: .* changes `(counter|history)`") as caught:
        rr.Runtime(rr.program(function), mode="inline")
    assert "keep it in a class op" in str(caught.value)


def test_a_file_that_was_edited_after_its_import_is_not_believed(runtime, tmp_path):
    path, source = tmp_path / "edited.py", "def f(x):\n    return b(x) + 1\n"
    path.write_text(source.replace("+ 1", "+ 2"))
    namespace = {"b": b}
    exec(compile(source, str(path), "exec"), namespace)
    assert runtime(rr.program(namespace["f"])).run(1) == 3


def test_statements_that_may_hide_state_keep_their_order(runtime):
    @rr.program
    def program(x):
        items = iter([1, 2, 3])
        y = b(a(x))
        first = list(zip(range(y), items, strict=False))
        return first, list(items), b(x)

    assert runtime(program).run(0) == program(0) == ([(0, 1), (1, 2)], [3], 0)


def test_a_global_that_cannot_be_copied_is_named():
    rows = (row for row in "ab")

    @rr.op
    def read():
        return next(rows)

    with pytest.raises(
        rr.CompileError, match=r"test_natural_python\.py:\d+: `read` uses `rows`, which cannot be copied"
    ):
        rr.Runtime(read, mode="inline")


def test_a_caught_error_leaves_the_heap_as_python_does(runtime):
    @rr.program
    def fill(out, x):
        y = a(x)
        out.append("too far")
        return y

    @rr.program
    def program(x):
        out = []
        with contextlib.suppress(ValueError):
            fill(out, b(x))
        return out

    assert runtime(program).run(-1) == []


STOP = object()


@functools.cache
def cached(n):
    return n if n < 2 else b(cached(n - 1))


@functools.singledispatch
def by_type(x):
    return a(x)


by_type.register(str, lambda x: b(x))


@rr.op(frozen=True)
class Base:
    def __init__(self, scale):
        self.scale = scale

    @classmethod
    def load(cls, text):
        return cls(int(text))

    def times(self, x):
        return x * self.scale if x else STOP


@rr.op
class Child(Base):
    def __init__(self):
        Base.__init__(self, 7)


loaded, child = Base.load("3"), Child()


@rr.program
def common_idioms(x):
    ids = collections.defaultdict(lambda: len(ids))
    y = a(x)
    first, second = ids[y], ids["z"]
    items = iter(range(6))
    rows = [(a(v), list(zip(range(1), items, strict=False))) for v in items]
    return cached(4), by_type(1), by_type("s"), loaded.times(0) is STOP, child.times(x), first, second, rows
    return store.write("dead code")


def test_common_idioms(runtime, mode):
    rt = runtime(common_idioms, mode=mode)
    assert rt.run(2) == common_idioms(2)
    assert rt.run(2)[:7] == (8, 2, "ss", True, 14, 0, 1)
    assert isinstance(child, Base)


@rr.program
def elements_see_each_iteration():
    groups = [(a(key), list(group)) for key, group in itertools.groupby([1, 1, 2])]
    seen, lengths = [], []
    for buffer in buffers(3):
        seen.append(float((b(a(buffer)) - buffer).max()))
        lengths.append(b(1) + len(seen))
    return groups, seen, lengths


def test_an_element_is_evaluated_before_anything_changes(runtime):
    assert runtime(elements_see_each_iteration).run() == ([(2, [1, 1]), (3, [2])], [2, 3, 4], [3, 4, 5])


def test_a_comprehension_stops_its_effects_at_an_error(runtime):
    rt = runtime(store.read, writing := rr.program(writes_then_fails, place="home"))
    with pytest.raises(ZeroDivisionError):
        rt[writing].run()
    assert rt[store.read].run() == [0]


def writes_then_fails():
    return [store.write(i) // 0 for i in range(3)]


def test_recursion_through_try(runtime):
    @rr.program
    def guarded(n):
        try:
            return 0 if n == 0 else b(guarded(n - 1)) + 1
        except KeyError:
            return None

    assert runtime(guarded).run(1000) == 2**1000 - 1


def test_runs_that_share_a_lock_take_turns(runtime):
    lock = threading.Lock()

    @rr.program(place="home")
    def program(x):
        with lock:
            return store.write(x), store.write(x)

    assert [second - first for first, second in runtime(program).map(range(8))] == [1] * 8


def test_a_random_generator_that_two_actors_would_copy_is_refused():
    rng = np.random.default_rng(0)
    one, two = rr.op(lambda: rng.random(), place="p"), rr.op(lambda: rng.normal(), place="q")
    with pytest.raises(rr.CompileError, match="draw from the random generator `rng`"):
        rr.Runtime(one, two, mode="inline")


def test_a_bound_generator_streams(runtime):
    class Model:
        def generate(self, n):
            yield from numbers(n)

    assert list(runtime(rr.program(Model().generate)).stream(3)) == [1, 2, 3]
