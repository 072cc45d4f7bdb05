import base64
import contextlib
import hashlib
import math
import os
import subprocess
import sys

import pytest
import torch
from torch._inductor.utils import clear_caches

from kernelopt.config import resolve
from kernelopt.runs import check_same_settings
from kernelopt.settings import Settings
from kernelopt.store.run import RunDirectory
from kernelopt.workers import compile_cache
from kernelopt.workers.environment import run_environment, worker_environment

KIB = 2**10
USE = "import os; from kernelopt.workers.compile_cache import in_use\nwith in_use(os.environ): pass\nprint(); input()"
LAYOUTS = (
    ("triton/{KEY}/kernel.cubin", "triton/{KEY}/__grp__kernel.json"),
    ("inductor/ab/{key}.main.cpp", "inductor/ab/{key}.main.so", "inductor/locks/{key}.lock"),
    ("inductor/fxgraph/ab/{key}/one", "inductor/fxgraph/ab/{key}/other"),
    ("inductor/aotautograd/{key}/one",),
    ("inductor/precompiled_headers/{key}.h", "inductor/precompiled_headers/{key}.h.gch"),
)


def write(path, size=KIB, when=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    os.utime(path, (when, when))
    return path


def fill(root, count):
    """Entries of 6 KiB in each compiler's layout, the oldest first."""
    entries = []
    for number in range(count):
        key = base64.b32encode(hashlib.sha256(str(number).encode()).digest()).decode().rstrip("=")
        layout = LAYOUTS[number % len(LAYOUTS)]
        paths = [root / name.format(KEY=key, key=key.lower()) for name in layout]
        entries.append([write(path, 6 * KIB // len(paths), when=number + 1) for path in paths])
    return entries


def remaining(entries):
    assert all(len({path.exists() for path in entry}) == 1 for entry in entries)
    return [number for number, entry in enumerate(entries) if entry[0].exists()]


@contextlib.contextmanager
def command(cache_dir, kib=1, **variables):
    """A process that has taken the caches as a fork server does."""
    base = {name: value for name, value in os.environ.items() if name not in compile_cache.FOLDERS}
    users = run_environment(
        base | {name: str(value) for name, value in variables.items()}, Settings(cache_gb=kib / 2**20)
    )
    environment = worker_environment(users, "cpu", str(cache_dir))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", USE], env=environment, **pipes) as process:
        assert process.stdout.readline() == b"\n"
        yield
        process.communicate(b"\n")


def start(*arguments, **variables):
    with command(*arguments, **variables):
        pass


@pytest.fixture
def root(tmp_path):
    for name in compile_cache.FOLDERS.values():
        compile_cache._claim(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(("kib", "kept"), [(60, range(10)), (20, [0, 8, 9]), (1, [])])
def test_whole_entries_go_in_the_order_of_their_last_use(root, kib, kept):
    entries = fill(root, 10)
    os.utime(entries[0][1], (100, 1))
    compile_cache.prune([root / "inductor", root / "triton"], kib * KIB)
    assert remaining(entries) == list(kept)


def test_nothing_but_the_compilers_entries_is_removed(root):
    entries, elsewhere = fill(root, 5), fill(root / "elsewhere", 5)
    others = [write(root / name) for name in ("memory/lessons.json", "notes", "inductor/ab/mine.py", "triton/my/file")]
    (root / "inductor/zz").symlink_to(root / "elsewhere/inductor/ab")
    (root / "triton" / ("A" * 52)).symlink_to(root / "elsewhere")
    start(root)
    assert (remaining(entries), len(remaining(elsewhere))) == ([], 5)
    assert all(path.exists() for path in others)


def test_a_cache_is_pruned_only_while_nobody_uses_it(tmp_path):
    with command(tmp_path):
        entries = fill(tmp_path, 5)
        start(tmp_path)
        assert len(remaining(entries)) == 5
    start(tmp_path)
    assert remaining(entries) == []


def test_a_folder_that_the_users_variable_names_is_left_alone(root):
    entries = fill(root, 5)
    start(root, TRITON_CACHE_DIR=root / "triton")
    assert remaining(entries) == [0]


def test_a_folder_that_was_already_filled_is_ours_only_in_the_default_place(tmp_path, monkeypatch):
    entries = fill(tmp_path / "kernelopt", 5)
    start(tmp_path / "kernelopt")
    assert len(remaining(entries)) == 5
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    start(tmp_path / "kernelopt")
    assert remaining(entries) == []


def test_a_cache_too_large_to_measure_in_time_is_judged_by_a_sample(root, monkeypatch):
    monkeypatch.setattr(compile_cache, "_LEAST_SAMPLE", 10)
    fill(root, 40)
    sample, share = compile_cache._sample([root / "inductor", root / "triton"], deadline=0)
    assert (len(sample), sum(entry.bytes for entry in sample) / share) == (10, 40 * 6 * KIB)


def test_inductor_works_after_any_of_its_real_entries_is_removed(root, monkeypatch):
    folder, x = root / "inductor", torch.randn(4, 4)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))

    def is_right():
        torch.compiler.reset()
        clear_caches()
        return torch.allclose(torch.compile(lambda x: x @ x)(x), x @ x)

    assert is_right()
    entries, _ = compile_cache._sample([folder], deadline=math.inf)
    assert "fxgraph" in {entry.paths[0].relative_to(folder).parts[0] for entry in entries}
    for entry in entries:
        entry.paths = [path for path in entry.paths if path.exists()]
        compile_cache._remove(entry)
        assert is_right()
    compile_cache.prune([folder], 0)
    assert [path.name for path in folder.rglob("*") if path.is_file() and path.stat().st_size] == []


def test_the_limit_may_change_when_a_run_is_resumed(tmp_path):
    changed = resolve(base=Settings(), cache_gb=0.5)
    check_same_settings(RunDirectory(tmp_path), Settings(), changed)
    assert changed.cache_gb == 0.5
