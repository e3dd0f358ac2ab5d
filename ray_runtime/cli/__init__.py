"""The `ray-runtime` command. Nothing heavy is imported until a command needs it, so that `--help` is quick."""

from __future__ import annotations

from collections.abc import Sequence

import click

from ray_runtime.cli.commands import commands
from ray_runtime.cli.errors import INTERRUPTED, Mistake, one_line


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    try:
        return commands.main(arguments, prog_name="ray-runtime", standalone_mode=False) or 0
    except click.ClickException as error:
        return _report(error)
    except OSError as error:
        return _report(Mistake(one_line(error)))
    except click.Abort:
        click.echo("Interrupted.", err=True)
        return INTERRUPTED


def _report(error: click.ClickException) -> int:
    click.echo(f"Error: {error.format_message()}", err=True)
    return error.exit_code
