"""The commands and their options."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from ray_runtime.explain_plan import Explanation

_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)
_SECONDS = click.FloatRange(0, 2**21, min_open=True, max_open=True)
_target = click.argument("target")
_split = click.option("--split", type=click.IntRange(1), metavar="N", help="Spread an ONNX model over N places.")
_fuse = click.option("--fuse/--no-fuse", default=True, help="--no-fuse gives each op, switch and exit its own actor.")


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ray-runtime")
@click.pass_context
def commands(context: click.Context) -> None:
    """Run tensor programs with loops, branches and recursion across Ray actors.

    A TARGET is file.py:name, for a program or op in a Python file, or model.onnx.

    \b
    Examples:
      ray-runtime run solve.py:power x0.npy tol=1e-9
      ray-runtime run model.onnx --rows in.parquet --output out.parquet
      ray-runtime explain solve.py:power --svg plan.svg
      ray-runtime kernels model.onnx --json

    \b
    Exit codes:
      0    success
      1    the run failed, or its actors could not start
      2    a mistake in the command, or in a file that it names
      3    some rows failed, and the others were written
      130  interrupted
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@commands.command(context_settings={"ignore_unknown_options": True})  # so that -1.5 can be an input
@_target
@click.argument("inputs", nargs=-1)
@click.option("-o", "--output", type=_FILE, help="A .npy, .npz, .json, .parquet or .arrow file; - prints JSON.")
@click.option("--rows", type=_FILE, help="Make one run for each row of a Parquet or Arrow IPC file.")
@click.option("--column", "columns", multiple=True, metavar="INPUT=COLUMN", help="Take an input from this column.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy this column of --rows to the output.")
@click.option("--in-flight", type=click.IntRange(1), metavar="N", help="Rows at once: 64, or 1 with --timeout.")
@click.option("--mode", type=click.Choice(["ray", "multiprocessing", "inline"]), default="ray", show_default=True)
@click.option("--address", metavar="ADDRESS", help="A Ray cluster: auto, HOST:PORT or ray://HOST:PORT.")
@click.option("--place", "places", multiple=True, metavar="NAME:OPTIONS", help="As in shard0:num_cpus=2,replicas=2.")
@click.option("--spread", is_flag=True, help="Put places on different nodes where possible.")
@_split
@_fuse
@click.option("--inline-limit", type=click.IntRange(0), metavar="BYTES", help="Larger tensors use the object store.")
@click.option("--timeout", type=_SECONDS, metavar="SECONDS", help="The most that each run may take.")
@click.option("--start-timeout", type=_SECONDS, metavar="SECONDS", help="The most to wait for a cluster to grow.")
@click.option("--timeline", type=_FILE, help="Write a trace for Perfetto.")
@click.option("--stats", is_flag=True, help="Report the messages and bytes sent between actors.")
def run(**options: Any) -> int:
    """Run TARGET once, or once for each row of a table.

    Each input is VALUE or NAME=VALUE. A value is a .npy, .npz or ONNX .pb file, a Python or JSON literal, or plain
    text. A list of numbers becomes an array. An .npz without a name gives all of its arrays, by their names.

    \b
    Examples:
      ray-runtime run solve.py:power '[1.0, 0.0]' tol=1e-9 --mode multiprocessing
      ray-runtime run solve.py:power x0.npy --address auto --place shard0:num_cpus=4
      ray-runtime run model.onnx inputs.npz --split 2 --output outputs.npz
      ray-runtime run model.onnx --rows in.parquet --keep id --output out.parquet
    """
    from ray_runtime.cli.running import Request, carry_out

    return carry_out(Request(**options))


@commands.command()
@_target
@_split
@_fuse
@click.option("--svg", type=_FILE, help="Also draw the plan in this file.")
def explain(target: str, split: int | None, fuse: bool, svg: Path | None) -> None:
    """Show TARGET's actors and what crosses between them.

    \b
    Examples:
      ray-runtime explain solve.py:power --no-fuse
      ray-runtime explain model.onnx --split 3 --svg plan.svg
    """
    from ray_runtime.files import check_writable, write_whole

    explanation = _explained(target, split, fuse)
    if svg:
        check_writable(svg)
        write_whole(svg, explanation.svg().encode())
    click.echo(explanation)


@commands.command()
@_target
@_split
@_fuse
@click.option("--json", "as_json", is_flag=True, help="Print all of it as JSON, with the descriptors.")
def kernels(target: str, split: int | None, fuse: bool, as_json: bool) -> None:
    """List TARGET's ONNX kernels and their back ends.

    \b
    Examples:
      ray-runtime kernels model.onnx --split 2
      ray-runtime kernels model.onnx --json > kernels.json
    """
    from ray_runtime.cli.kernel_list import listing

    found = _explained(target, split, fuse).kernels
    click.echo(json.dumps(found, indent=2) if as_json else listing(found))


def _explained(target: str, split: int | None, fuse: bool) -> Explanation:
    from ray_runtime.cli.loading import load

    return load(target, split).explain(fuse)
