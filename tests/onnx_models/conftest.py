import pytest


@pytest.fixture(scope="package", autouse=True)
def private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_RUNTIME_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
