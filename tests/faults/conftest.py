import pytest

from faults.support import PROCESSES, Gate


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()


@pytest.fixture
def processes(runtime):
    """Makes runtimes whose actors are real processes."""
    return lambda *programs, **options: runtime(*programs, mode=PROCESSES, **options)
