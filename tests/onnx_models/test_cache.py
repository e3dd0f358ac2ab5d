"""The disk cache."""

import gc
import os
import stat
import threading

import pytest

import ray_runtime as rr
from onnx_models.support import assert_same, normal, parse
from op_kernels.cache import DiskCache

MIB = 2**20


@pytest.fixture
def cache(tmp_path):
    return DiskCache(tmp_path / "kernels", limit=3 * MIB + 100)


def fetch(cache, key, size=10):
    """Whether the entry had to be built."""
    with cache.entry(key) as folder:
        missing = not (folder / "code").exists()
        if missing:
            (folder / "code").write_bytes(bytes(size))
        assert (folder / "code").read_bytes() == bytes(size)
    return missing


def test_builders_that_start_together_build_once(cache):
    start, built = threading.Barrier(8), []

    def builder():
        start.wait()
        built.append(fetch(cache, "key", MIB))

    threads = [threading.Thread(target=builder) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(built) == [False] * 7 + [True]


@pytest.mark.parametrize("file", ["code", "sha256", "stray"])
def test_a_damaged_entry_is_rebuilt(cache, file):
    fetch(cache, "key")
    (cache.root / "key" / file).write_bytes(b"0123456789")
    assert [fetch(cache, "key"), fetch(cache, "key")] == [True, False]


def test_a_failed_build_leaves_nothing(cache):
    with pytest.raises(KeyboardInterrupt), cache.entry("key") as folder:
        (folder / "code").write_bytes(b"half")
        raise KeyboardInterrupt
    assert fetch(cache, "key")


def test_the_least_recently_used_is_evicted(cache):
    for age, key in enumerate("abc"):
        fetch(cache, key, MIB - 100)
        os.utime(cache.root / key, (age, age))
    fetch(cache, "a", MIB - 100)
    fetch(cache, "d", MIB - 100)
    assert sorted(path.name for path in cache.root.iterdir()) == ["a", "c", "d"]


def test_an_entry_in_use_is_not_evicted(cache):
    fetch(cache, "busy", 2 * MIB)
    with cache.entry("busy") as folder:
        fetch(cache, "new", 2 * MIB)
        assert (folder / "code").exists()


def test_entries_are_private(cache):
    fetch(cache, "key")
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in [cache.root, *cache.root.rglob("*")])


def test_a_folder_that_others_can_write_to_is_not_used(cache):
    fetch(cache, "key")
    cache.root.chmod(0o777)
    with pytest.warns(UserWarning, match="another user can write"):
        assert fetch(cache, "key")


def test_a_model_is_optimised_once_and_again_after_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_RUNTIME_CACHE", str(tmp_path))
    proto = parse("g (float[3] h0) => (h20) {" + "".join(f" h{k + 1} = Neg(h{k})" for k in range(20)) + "}")

    def load_and_run():
        assert_same(rr.load_onnx(proto)(normal(3)), [normal(3)])
        gc.collect()  # empties the memory cache
        (path,) = tmp_path.glob("kernels/*/optimised.onnx")
        return path, path.stat().st_mtime_ns, path.read_bytes()

    path, _, content = first = load_and_run()
    assert load_and_run() == first
    path.write_bytes(content[:50])
    assert load_and_run()[2] == content
