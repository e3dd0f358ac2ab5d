"""Exit codes, and errors as a terminal should show them."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

import click

RUN_FAILED, MISTAKE, ROWS_FAILED, INTERRUPTED = 1, 2, 3, 130


class Mistake(click.ClickException):
    """Something is wrong with the command, or with a file that it names."""

    exit_code = MISTAKE


class RunFailed(click.ClickException):
    """The runtime's errors carry the user's traceback as notes. Our own frames would only bury it."""

    exit_code = RUN_FAILED

    def __init__(self, error: BaseException) -> None:
        super().__init__("".join(traceback.format_exception_only(error)).rstrip())


def one_line(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).split())


@contextlib.contextmanager
def mistakes(prefix: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise Mistake(f"{prefix}{one_line(error)}") from None


@contextlib.contextmanager
def failures() -> Iterator[None]:
    try:
        yield
    except (click.ClickException, click.Abort):
        raise
    except Exception as error:
        raise RunFailed(error) from None
