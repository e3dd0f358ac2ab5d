"""Long trials of crashes, overload and leaks: `python -m benchmarks.trials --help`."""

from __future__ import annotations

import faulthandler
import sys
import time

import click

from benchmarks import trials_of_crashes as crashes
from benchmarks import trials_of_load as load

TRIALS = {
    "kills": crashes.kills,
    "recovery": crashes.recovery,
    "no-node": crashes.no_node,
    "soak": load.soak,
    "flood": load.flood,
    "churn": load.churn,
    "store": load.store,
}
ONLY_ON_RAY = ("no-node", "store")
HANG_SECONDS = 1800


@click.command(epilog="\b\n" + "\n".join(f"{name:10}{trial.__doc__}" for name, trial in TRIALS.items()))
@click.argument("names", metavar="TRIAL...", nargs=-1, required=True, type=click.Choice(list(TRIALS)))
@click.option("--mode", type=click.Choice(["ray", "multiprocessing"]), default="ray", show_default=True)
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Of the full size.")
@click.option("--seed", default=0)
def main(names: tuple[str, ...], mode: str, scale: float, seed: int) -> None:
    """Runs each TRIAL and prints its figures. Exits with 1 if any misses its target."""
    if mode != "ray" and (refused := [name for name in names if name in ONLY_ON_RAY]):
        raise click.UsageError(f"{refused[0]} needs --mode ray")
    missed = False
    for name in names:
        faulthandler.dump_traceback_later(HANG_SECONDS * max(scale, 1), exit=True)
        start = time.monotonic()
        has_met, figures = TRIALS[name](mode, scale, seed)
        click.echo(f"{name} ({mode}, {time.monotonic() - start:.0f} s): {'met' if has_met else 'MISSED'}")
        click.echo("\n".join(f"  {what}: {figure}" for what, figure in figures.items()))
        missed |= not has_met
    sys.exit(missed)


if __name__ == "__main__":
    main()
