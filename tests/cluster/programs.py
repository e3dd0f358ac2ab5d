"""Programs and checks that several clusters share."""

import numpy as np
import pytest

import ray_runtime as rr
from cluster.support import links_of_this_actor


@rr.op(place="a")
def double(x):
    return x * 2


@rr.op(place="b")
def add_one(x):
    return x + 1


@rr.op(place="b")
def call_at_b(function):
    return function()


@rr.program(place="a")
def grow(x, limit):
    while x[0] < limit:
        x = add_one(double(x))
    return x


@rr.program(place="a")
def step(x):
    if x[0] > 0:
        return add_one(x)
    return add_one(double(x))


def nodes_of(rt):
    return {actor.place: actor.node_id for actor in rt.actors}


def links_at_b(rt):
    return rt[call_at_b].run(links_of_this_actor)


def check_small_and_large_tensors(rt):
    for size in (8, 300_000):
        x = np.arange(float(size))
        np.testing.assert_array_equal(rt[grow].run(x, 20), grow(x, 20))
    assert rt.stats()["store_bytes"] >= x.nbytes
    with pytest.raises(TypeError, match="concatenate"):
        rt[add_one].run("text")


def check_switch_and_exit_apart(places):
    with rr.Runtime(step, places=places, fuse=False, inline_limit=0) as rt:
        switches, exits = ({a.node_id for a in rt.actors if a.name.startswith(kind)} for kind in ("switch@", "exit@"))
        assert len(switches) == len(exits) == 1 and switches != exits
        assert len({actor.pid for actor in rt.actors}) == len(rt.actors)
        for x in (np.ones(3), -np.ones(3)):
            np.testing.assert_array_equal(rt.run(x), step(x))
        stats = rt.stats()
        assert stats["store_bytes"] > 0 and stats["inline_bytes"] == stats["live_frames"] == 0
