"""Adding ops and programs to a plan that is already running, so that a failure leaves no trace."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator

from ray_runtime.plan import Plan


@contextlib.contextmanager
def undone_on_error(plan: Plan) -> Iterator[None]:
    saved = [(part, {name: _copied(value) for name, value in vars(part).items()}) for part in (plan, *plan.hosts)]
    try:
        yield
    except BaseException:
        routes = plan.routes
        for part, fields in saved:
            vars(part).update(fields)
        # Some actors may have installed an op under one of these indexes, so none is given out again.
        plan.routes |= {f"failed {route.index}": route for key, route in routes.items() if key not in plan.routes}
        raise


def _copied(value: object) -> object:
    return copy.copy(value) if isinstance(value, list | dict | set) else value
