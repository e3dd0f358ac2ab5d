"""Against a real kernel. One serves all the tests, so that Ray starts once."""

import textwrap
from pathlib import Path

import nbformat
import psutil
import pytest
from jupyter_client.manager import start_new_kernel

import ray_runtime as rr

TOUR = Path(__file__).parent.parent / "examples" / "tour.ipynb"
DEFINITIONS = """
    import numpy as np
    import ray_runtime as rr

    @rr.op
    def step(x):
        return x + {}

    @rr.op
    def say(x):
        if x == 0:
            print("from the op")
        return x

    @rr.program
    def count(x, n):
        while x < n:
            x = step(say(x))
        return x
"""


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def outputs(self, code, interrupt_on=None):
        """What the cell shows: only the messages that the kernel says are this cell's."""
        cell, shown = self.client.execute(textwrap.dedent(code), stop_on_error=False), []
        while True:
            message = self.client.get_iopub_msg(timeout=90)
            content = message["content"]
            if message["parent_header"].get("msg_id") == cell:
                if content.get("execution_state") == "idle":
                    return shown
                shown.append(content)
                if interrupt_on and interrupt_on in content.get("text", ""):
                    self.manager.interrupt_kernel()

    def run(self, code):
        shown = self.outputs(code)
        assert not [line for content in shown for line in content.get("traceback", ())]
        return shown

    def value(self, code, kind="text/plain"):
        return next(content["data"][kind] for content in self.run(code) if "data" in content)

    def error(self, code, **options):
        return next(content["ename"] for content in self.outputs(code, **options) if "ename" in content)

    def pids(self):
        return [int(pid) for pid in self.value("[actor.pid for actor in rt.actors]").strip("[]").split(",")]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    manager, client = start_new_kernel(cwd=tmp_path_factory.mktemp("notebook"), startup_timeout=120)
    yield Kernel(manager, client)
    client.stop_channels()
    manager.shutdown_kernel()


def alive(pids):
    return [pid for pid in pids if psutil.pid_exists(pid)]


def test_the_tour(kernel):
    cells = [cell for cell in nbformat.read(TOUR, 4).cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    kinds = {kind for cell in cells for content in kernel.run(cell.source) for kind in content.get("data", ())}
    assert {"image/svg+xml", "text/html"} <= kinds


def test_cells_define_redefine_await_print_and_are_interrupted(kernel, mode):
    for stride in (1, 7):
        kernel.run(DEFINITIONS.format(stride))
        kernel.run(f"rt = rr.Runtime(count, mode={mode!r})")
        assert kernel.value("await rt.submit(1, 2)") == str(1 + stride)
    assert kernel.value("rr.explain(count).blocking") == "[]"
    assert "".join(content.get("text", "") for content in kernel.run("rt.run(0, 1)")) == "from the op\n"
    for endless in ("rt.run(0, np.inf)", "await rt.submit(0, np.inf)"):
        assert kernel.error(endless, interrupt_on="from the op") in ("KeyboardInterrupt", "CancelledError")
        assert kernel.value("rt.run(1, 2), rt.stats()['runs'], rt.stats()['live_frames']") == "(8, 0, 0)"
    kernel.run("rt.close()")


def test_running_a_cell_again_leaks_no_actors(kernel):
    kernel.run(DEFINITIONS.format(1))
    cell = "rt = rr.Runtime(step, mode='multiprocessing')\nrt"
    table, first = kernel.value(cell, "text/html"), kernel.pids()
    assert f">{first[0]}</td>" in table and kernel.value("__ is rt") == "True"
    assert kernel.error("rt.run('text')") == "TypeError"
    kernel.run(cell)
    second = kernel.pids()
    assert not alive(first) and alive(second)
    kernel.run("del rt")
    assert not alive(second)


def test_a_runtime_with_no_name_can_be_given_one_in_the_next_cell(kernel):
    kernel.run(DEFINITIONS.format(1))
    kernel.run("rr.Runtime(step, mode='inline')")
    kernel.run("kept = {'rt': _}")
    assert kernel.value("kept['rt'].run(1), _ is kept.pop('rt')") == "(2, True)"


def test_a_runtime_shows_its_state_and_its_names_stay_text(runtime):
    rt = runtime(rr.op(abs, place="<b>"))
    assert repr(rt) == "<Runtime of op abs: inline, 1 actor>" and "&lt;b&gt;</td>" in rt._repr_html_()
    rt.close()
    assert repr(rt) == "<Runtime of op abs: inline, closed>" and "<table>" not in rt._repr_html_()
