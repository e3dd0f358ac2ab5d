"""Every kind of value survives every route, and nothing that crosses is shared."""

import collections
import dataclasses
import threading
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import ray_runtime as rr
from op_kernels import identity


class Point(NamedTuple):
    x: np.ndarray
    label: str


@dataclasses.dataclass
class State:
    cache: list
    step: int = 0

    def total(self):
        return sum(part.sum() for part in self.cache)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: np.ndarray


@dataclasses.dataclass
class Forgetful:
    x: int

    def __reduce__(self):
        return Forgetful, (7,)


class Opaque:
    def __init__(self):
        self.data = np.zeros(5000)


def arrays(n):
    base = np.arange(n * 6).reshape(n, 6)
    dtypes = [bool, np.uint8, np.float16, complex, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4, ">f8"]
    dtypes += ["U3", "S2", "datetime64[s]", "timedelta64[ms]", [("a", "i2"), ("b", "f8")], object, np.longdouble]
    plain = [(base % 7).astype(dtype) for dtype in dtypes]
    return [*plain, np.asfortranarray(base), base[::2, ::-1], np.broadcast_to(base[0], (n, 6))]


VALUES = [
    *arrays(2),
    *arrays(4000),
    np.array(["some", "text"], np.dtypes.StringDType()),
    np.ma.masked_array([1, 2], [True, False]),
    *[np.array(3.5), np.zeros((2, 0), np.int8), np.float32(1.5), np.bool_(True), ml_dtypes.bfloat16(2), np.str_("s")],
    *[np.datetime64("2020-01-01"), None, True, 2**80, -(2**63), 1.5, 2j, "naïve \ud800", "x" * 40_000, b"\0" * 40_000],
    *[
        (),
        [],
        (1, [2.0, None], {"k": np.arange(3)}),
        list(range(100)),
        {1, 2},
        collections.OrderedDict(z=np.ones(5000)),
    ],
    *[Point(np.arange(2), "p"), State([np.ones(2), np.ones(9000)], 3), Frozen(np.ones(2))],
    *[{1: "é", (2, "k"): {"deep": [State([]), Point(np.int32(1), "p")]}, None: 2**70}, [[0] * 40] * 40, Forgetful(7)],
    *[
        (np.int16(1), np.longdouble(2), np.uint8(3), np.complex64(4), np.timedelta64(5, "s")),
        {},
        ["\ud800", range(2)],
    ],
]


@rr.op
def here(value):
    return value


@rr.op
def there(value):
    return value


@rr.program
def round_trip(value):
    return here(there(here(value)))


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape, got.tolist()) == (expected.dtype, expected.shape, expected.tolist())
        assert got.flags.writeable
    elif dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            assert_same(getattr(got, field.name), getattr(expected, field.name))
    elif isinstance(expected, tuple | list | dict):
        flat = [list(value.items() if isinstance(value, dict) else value) for value in (got, expected)]
        for pair in zip(*flat, strict=True):
            assert_same(*pair)
    else:
        assert got == expected


@pytest.mark.parametrize(
    ("mode", "inline_limit"), [("inline", 2**20), ("multiprocessing", 2**20), ("ray", 2**20), ("ray", 0)]
)
def test_values_keep_their_types(runtime, mode, inline_limit):
    rt = runtime(round_trip, mode=mode, inline_limit=inline_limit)
    for value, result in zip(VALUES, rt.map(VALUES), strict=True):
        assert_same(result, value)
        assert_same(round_trip(value), value)


def test_a_class_that_comes_back_keeps_its_own_methods(runtime):
    method = State.total
    assert runtime(round_trip, mode="multiprocessing").run(State([np.ones(3)])).total() == 3
    assert State.total is method


def test_other_objects_pass_by_reference_within_a_place_and_arrive_writable(runtime, mode):
    make = rr.op(lambda: (threading.Lock(), Opaque()), place="p")
    use = rr.op(lambda lock: lock.locked(), place="p")

    @rr.program(place="q")
    def program(wants_the_lock):
        lock, thing = make()
        thing.data += 1
        wanted = lock if wants_the_lock else None
        return use(lock), thing.data.sum(), wanted

    rt = runtime(program, mode=mode)
    assert rt.run(False) == (False, 5000, None)
    with pytest.raises(TypeError, match="`lock` has to cross between actors, but cannot be pickled"):
        rt.run(True)


@pytest.mark.parametrize("size", [4, 300_000])
def test_writing_into_an_argument_is_one_error_everywhere_and_harms_no_sibling(runtime, mode, size):
    @rr.op(place="encoder")
    def normalise(scale, x):
        x /= scale
        return x

    @rr.op(place="encoder")
    class Witness:
        def see(self, x=None):
            self.seen = getattr(self, "seen", None) if x is None else x.max()
            return self.seen

    witness = Witness()

    @rr.program
    def program(x):
        y = there(x)
        return witness.see(y), normalise(np.float64(2), y)

    rt = runtime(program, mode=mode)
    for call in (rt.run, program):
        with pytest.raises(ValueError, match=r"test_values\.py:\d+: op `normalise` .*wrote into its argument `x`"):
            call(np.ones(size))
    assert rt[witness.see].run() == 1


@pytest.mark.parametrize("value", [[1], {"k": [1]}, State([1]), {1}])
def test_changing_a_container_is_an_error(runtime, value):
    @rr.op
    def spoil(box):
        (box["k"] if isinstance(box, dict) else getattr(box, "cache", box)).clear()

    for call in (runtime(spoil).run, spoil):
        with pytest.raises(ValueError, match="changed its argument `box`"):
            call(value)


@rr.op(writes="cache")
def update(cache):
    cache += 1
    return cache, cache.ctypes.data


@pytest.mark.parametrize("home", ["update", "elsewhere"])
def test_a_written_argument_is_moved_if_the_caller_is_done_with_it(runtime, home):
    @rr.program(place=home)
    def program():
        cache, addresses = np.zeros(5000), set()
        for _ in range(5):
            cache, address = update(cache)
            addresses.add(address)
        newer, _ = update(cache)
        return len(addresses), cache.max(), newer.max()

    assert runtime(program).run() == (1, 5, 6)


def test_a_result_outlives_later_runs_and_the_runtime(runtime):
    rt = runtime(round_trip, mode="ray")
    kept = rt.run(np.arange(500_000))
    rt.run(np.zeros(500_000))
    rt.close()
    assert (kept == np.arange(500_000)).all()


def test_submit_copies_its_arguments(runtime, mode):
    rt, x = runtime(round_trip, mode=mode), np.zeros(200_000)
    futures = []
    for step in range(5):
        x[:] = step
        futures.append(rt.submit(x))
    assert [set(future.result()) for future in futures] == [{0}, {1}, {2}, {3}, {4}]


def test_take_moves_only_what_nobody_else_can_reach():
    box = [np.ones(10)]
    address = box[0].ctypes.data
    assert identity.take(box, 0).ctypes.data == address
    for other in (box[0][:], box[0]):
        assert not np.shares_memory(identity.take(box, 0), other)
    shared = [np.ones(10)]
    assert not np.shares_memory(identity.take([shared], 0)[0], shared[0])
    assert not np.shares_memory(identity.take([shared[0][:]], 0), shared[0])


def test_a_tree_with_links_to_its_parents_crosses_whole(runtime):
    root = State([np.ones(2)])
    root.cache.append(State([root]))
    for tree in (runtime(round_trip).run(root), round_trip(root)):
        assert tree.cache[1].cache[0] is tree is not root
