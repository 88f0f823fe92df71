"""Whatever happens to the kernels' cache costs a compilation at most, and the next process finds it whole again."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from sb3_ext.nn.kernels.jit import kernel

# Each run is a process of its own, since damaged machine code kills the one that loads it.
SCRIPT = """
import sys
import numpy as np
from sb3_ext.nn.kernels.optimizers import clip_norm, polyak_step

for dtype in sys.argv[1:]:
    target = np.array([0, 0], dtype)
    polyak_step(target, np.array([6, 8], dtype), 0.5)
    assert clip_norm(target, 10.0) == 5
print(len(clip_norm.stats.cache_misses) + len(polyak_step.stats.cache_misses))
"""
BOTH_TYPES = ("float32", "float64")


def start(cache, dtypes=BOTH_TYPES, prelude="", **variables):
    env = {**os.environ, "NUMBA_CACHE_DIR": str(cache), **variables}
    return subprocess.Popen([sys.executable, "-c", prelude + SCRIPT, *dtypes], env=env, stdout=subprocess.PIPE, text=True)


def count_compilations(process):
    output, _ = process.communicate(timeout=100)
    assert process.returncode == 0
    return int(output)


def files_in(cache):
    return sorted(path for path in cache.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def whole_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    assert count_compilations(start(cache)) == 4
    return cache


@pytest.fixture
def cache(whole_cache, tmp_path):
    return shutil.copytree(whole_cache, tmp_path / "cache")


DAMAGES = {
    "empty": lambda own, other: b"",
    "cut": lambda own, other: own[: len(own) // 2],
    "zeroed": lambda own, other: bytes(len(own)),
    "one zeroed sector": lambda own, other: own[:512] + bytes(512) + own[1024:],
    "one flipped bit": lambda own, other: own[:600] + bytes([own[600] ^ 1]) + own[601:],
    "swapped": lambda own, other: other,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_files_are_compiled_again_and_replaced(cache, damage):
    paths = files_in(cache)
    contents = [path.read_bytes() for path in paths]
    for index, path in enumerate(paths):
        path.write_bytes(DAMAGES[damage](contents[index], contents[index - 1]))
        path.chmod(0o444)
    assert count_compilations(start(cache)) == 4
    assert count_compilations(start(cache)) == 0
    assert files_in(cache) == paths


def test_a_file_that_can_be_neither_read_nor_replaced_costs_only_its_own_compilation(cache):
    # Permissions do not stop root, but a folder where a file should be does.
    path = files_in(cache)[0]
    path.unlink()
    path.mkdir()
    assert count_compilations(start(cache)) == 1


@pytest.mark.skipif(os.name != "posix", reason="It needs a limit on the size of files.")
def test_writes_that_fail_halfway_stop_nothing_and_are_made_good(tmp_path):
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    # Python would cut its own bytecode files short.
    assert count_compilations(start(tmp_path, prelude=full_disk, PYTHONDONTWRITEBYTECODE="1")) == 4
    assert count_compilations(start(tmp_path)) == 4
    assert count_compilations(start(tmp_path)) == 0


def test_concurrent_writers_keep_every_signature(tmp_path):
    writers = [start(tmp_path, dtypes) for dtypes in (["float32"], ["float64"], ["float32"])]
    for writer in writers:
        count_compilations(writer)
    assert count_compilations(start(tmp_path)) == 0


def test_another_cpu_has_a_folder_of_its_own_and_refuses_our_files(cache):
    ours = files_in(cache)
    other_cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    assert count_compilations(start(cache, **other_cpu)) == 4
    theirs = sorted(set(files_in(cache)) - set(ours))
    assert {path.parent for path in theirs}.isdisjoint(path.parent for path in ours)

    for source, target in zip(ours, theirs, strict=True):
        shutil.copy(source, target)
    assert count_compilations(start(cache, **other_cpu)) == 4
    assert count_compilations(start(cache)) == 0


def first_of(values):
    return values[0]


def test_a_folder_that_is_lost_after_the_import_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compiled = kernel(first_of)
    folder = Path(compiled.stats.cache_path)
    assert folder.is_relative_to(tmp_path)
    folder.rmdir()
    folder.touch()
    assert compiled(np.array([7.0])) == 7
    assert str(tmp_path) == numba.config.CACHE_DIR
