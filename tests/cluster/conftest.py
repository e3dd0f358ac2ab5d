import os

import pytest

pytest.register_assert_rewrite("cluster.programs", "cluster.support")


def pytest_collection_modifyitems(items):
    """The `on_*.py` files need the environment that `test_clusters.py` gives them."""
    from cluster.support import MARK

    for item in items:
        if item.path.match("cluster/on_*.py") and MARK not in os.environ:
            item.add_marker(pytest.mark.skip(f"run tests/cluster/test_clusters.py -k {item.path.stem}"))
