import pytest


@pytest.fixture(scope="module", autouse=True)
def one_thread_and_a_private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")  # thousands of sessions would each start a pool
        patch.setenv("RAY_RUNTIME_CACHE", str(tmp_path_factory.getbasetemp() / "kernel-cache"))
        yield
