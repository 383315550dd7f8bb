"""Folders that lack hard links, locks or fsync, and the paths that processes must agree on."""

import errno
import fcntl
import gc
import itertools
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from aro_cluster.driver.driver import Driver
from aro_cluster.run.replay import Run
from aro_datasets.dataset.yolo_folder import CachedYolo
from aro_datasets.storage.cache import absolute_path_settings, cache_folder, make_room
from aro_datasets.storage.store import FolderStore
from support import new_run

FORK = multiprocessing.get_context("fork")


def refusing(code):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.fixture(scope="module")
def exfat(tmp_path_factory):
    if not (shutil.which("mkfs.exfat") and shutil.which("mount.exfat-fuse")):
        pytest.skip("exfatprogs and exfat-fuse are not installed")
    image, folder = tmp_path_factory.mktemp("image") / "disk", tmp_path_factory.mktemp("exfat")
    image.touch()
    os.truncate(image, 64 << 20)
    subprocess.run(["mkfs.exfat", image], check=True, capture_output=True)
    if subprocess.run(["mount", "-t", "exfat-fuse", "-o", "loop", image, folder], capture_output=True).returncode:
        pytest.skip("mounting exFAT needs root, FUSE and a loop device")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(params=["exFAT", "simulated"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "exFAT":
        return Path(tempfile.mkdtemp(dir=request.getfixturevalue("exfat")))
    flock, plain = fcntl.flock, tmp_path / "plain"

    def flock_elsewhere(file, operation):
        path = Path(f"/proc/self/fd/{file if isinstance(file, int) else file.fileno()}").resolve()
        return (refusing(errno.ENOLCK) if path.is_relative_to(plain) else flock)(file, operation)

    monkeypatch.setattr(os, "link", refusing(errno.ENOSYS))
    monkeypatch.setattr(os, "fsync", refusing(errno.EINVAL))
    monkeypatch.setattr(fcntl, "flock", flock_elsewhere)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return plain


def test_one_racing_process_wins_and_no_reader_sees_half_a_file(folder):
    store, racers, rounds = FolderStore(folder), 4, 60
    barrier, wins = FORK.Barrier(racers, timeout=60), FORK.SimpleQueue()

    def race(racer):
        for key in map(str, range(rounds)):
            barrier.wait()
            won = store.create(key, bytes([racer]) * 20_000)
            data = store.read(key)
            assert (len(data), data[0] == racer) == (20_000, won)
            if won:
                wins.put((key, racer))

    processes = [FORK.Process(target=race, args=(racer,)) for racer in range(racers)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * racers
    winners = sorted(wins.get() for _ in range(rounds))
    assert wins.empty()
    assert winners == [(key, store.read(key)[0]) for key in store.names()]


@pytest.mark.parametrize("interruption", ["a kill", "a rival"])
def test_a_create_can_be_interrupted_before_any_step(folder, interruption):
    """An audit hook stops it before each call that opens, lists, links, renames or deletes."""
    store = FolderStore(folder)

    def create(key, step):
        steps, rival_wins = itertools.count(), []

        def interrupt(event, arguments):
            if (event == "open" or event.startswith("os.")) and next(steps) == step:
                if interruption == "a kill":
                    os._exit(9)
                rival_wins.append(store.create(key, b"rival"))

        sys.addaudithook(interrupt)
        won = store.create(key, b"first")
        right = won + sum(rival_wins) == 1 and store.read(key) == (b"first" if won else b"rival")
        os._exit(1 if not right else 9 if rival_wins else 0)

    for step in itertools.count():
        process = FORK.Process(target=create, args=(key := f"{step}.json", step))
        process.start()
        process.join()
        assert process.exitcode in (0, 9)
        found = store.read_optional(key)
        assert found in (None, b"first", b"rival")
        assert (store.create(key, b"later"), store.read(key)) == (found is None, found or b"later")
        if process.exitcode == 0:
            break
    assert step >= 5


def test_a_run_and_the_cache_work_there(folder, dataset, monkeypatch):
    monkeypatch.setenv("ARO_CACHE_DIR", str(folder / "cache"))
    with Driver(new_run(dataset, folder / "run")) as driver:
        assert Run.open(str(folder / "run")).driver == driver.record
    cached = CachedYolo(dataset)
    label = next(cached.data_yaml.parent.glob("labels/val/*"))
    sound = label.read_bytes()
    label.write_bytes(sound[::-1])
    CachedYolo(dataset)
    monkeypatch.setenv("ARO_CACHE_LIMIT", "0")
    make_room(0)
    assert label.read_bytes() == sound
    del cached
    gc.collect()
    make_room(0)
    assert not label.exists()


@pytest.mark.parametrize(("given", "meant"), [("relative", "start/relative"), ("~/cache", "home/cache")])
def test_a_process_that_changes_its_folder_keeps_its_paths(tmp_path, given, meant):
    (start := tmp_path / "start").mkdir()
    program = (
        "import os; from aro_datasets.storage.cache import cache_folder; os.chdir('/');"
        "print(cache_folder(), os.environ['AWS_CONFIG_FILE'], sep='\\n')"
    )
    settings = {"ARO_CACHE_DIR": given, "AWS_CONFIG_FILE": given, "HOME": str(tmp_path / "home")}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=start, env=os.environ | settings)
    assert output.decode().splitlines() == [str(tmp_path / meant)] * 2


def test_without_a_writable_home_the_cache_is_private_and_avoids_planted_folders(tmp_path, dataset, monkeypatch):
    (tmp_path / "home").touch()  # Not even root can write in it.
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("ARO_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    cache_folder().chmod(0o777)
    (linked := cache_folder()).rename(tmp_path / "target")
    linked.symlink_to(tmp_path / "target")
    chosen = cache_folder()
    assert (chosen.parent, chosen.lstat().st_mode, list(chosen.iterdir())) == (tmp_path, 0o40700, [])
    assert CachedYolo(dataset).data_yaml.is_relative_to(chosen)
    assert absolute_path_settings()["ARO_CACHE_DIR"] == str(chosen)
