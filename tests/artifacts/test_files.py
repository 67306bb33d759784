"""A damaged file is never loaded, and a good one is never lost to a save."""

import errno
import io
import os
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from damage import with_a_flipped_bit, without_checksums
from reference import KERNELS, described, reloaded
from torch import nn

import scriptoptim as so
from scriptoptim import _artifact


def small():
    return so.SGD([torch.full([100], 1.5)], lr=0.5, kernel="portable")


@pytest.fixture
def path(tmp_path):
    so.save(small(), tmp_path / "opt.pt")
    return tmp_path / "opt.pt"


@pytest.mark.parametrize("record", ["data/0", "data.pkl", ".py"])
def test_a_flipped_bit_is_refused(path, record):
    with_a_flipped_bit(path, path, record)
    for source in (path, io.BytesIO(path.read_bytes())):
        with pytest.raises(ValueError, match=f"damaged: its record .*{record} fails its checksum"):
            so.load(source)


def test_a_file_with_no_checksums_loads(path, tmp_path):
    module = so.load(without_checksums(path, tmp_path / "bare.pt"), kernel="portable")
    assert module.params()[0].tolist() == [1.5] * 100


class Accented(nn.Module):
    def __init__(self):
        super().__init__()
        self.tête = nn.Linear(2, 2)

    def forward(self, x):
        return self.tête(x)


class Modèle(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)


class Shadowing(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, torch):
        return (torch @ self.weight).relu()


@pytest.mark.parametrize(("kind", "place"), [(Accented, "getattr"), (Modèle, "Mod"), (Shadowing, r"torch\.")])
def test_a_file_that_would_not_load_replaces_nothing(path, kind, place):
    before, model, stream = path.read_bytes(), kind(), io.BytesIO()
    opt = so.SGD(model.parameters(), kernel="portable")
    for target in (path, stream):
        with pytest.raises(ValueError, match=f"nothing was saved.*{place}.*only ASCII"):
            so.save(opt, target, model=model)
    assert (path.read_bytes(), stream.getvalue(), os.listdir(path.parent)) == (before, b"", ["opt.pt"])


# Far less room is left than one copy of the optimizer needs.
IN_LITTLE_MEMORY = """
import resource, torch, scriptoptim as so
opt = so.SGD([torch.ones(2**25), torch.ones(0)], kernel="portable")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**26, resource.RLIM_INFINITY))
so.save(opt, "by_name.pt")
with open("by_stream.pt", "wb") as file:
    so.save(opt, file)
"""


def test_saving_needs_less_memory_than_half_the_file(tmp_path):
    subprocess.run([sys.executable, "-c", IN_LITTLE_MEMORY], cwd=tmp_path, check=True, timeout=200)
    for name in ("by_name.pt", "by_stream.pt"):
        assert so.load(tmp_path / name, kernel="portable").params()[0].count_nonzero() == 2**25
        (tmp_path / name).unlink()


def test_a_large_job_with_an_empty_tensor_in_an_attribute(path):
    model = nn.Linear(2048, 1100)
    model.spare = [torch.empty(0)]
    so.save(so.SGD(model.parameters(), kernel="portable"), path, model=model)
    assert so.load(path, kernel="portable").model.weight.equal(model.weight)


def test_a_private_file_is_never_open_to_others(path, monkeypatch):
    modes, write = [], _artifact.write_module

    def watching(module, tensors, file):
        modes.append(stat.S_IMODE(os.fstat(file.fileno()).st_mode))
        write(module, tensors, file)

    monkeypatch.setattr(_artifact, "write_module", watching)
    path.chmod(0o640)
    so.save(small(), path)
    assert (modes, stat.S_IMODE(path.stat().st_mode)) == ([0o600], 0o640)


def test_a_link_to_nothing_is_written_through(tmp_path):
    (link := tmp_path / "link").symlink_to("opt.pt")
    so.save(small(), link)
    assert link.is_symlink() and so.load(tmp_path / "opt.pt", kernel="portable").get_option(0, "lr") == 0.5


def test_a_folder_that_cannot_be_flushed(path, monkeypatch):
    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", files_only)
    so.save(so.SGD([torch.ones(1)], lr=0.25, kernel="portable"), path)
    assert so.load(path, kernel="portable").get_option(0, "lr") == 0.25


def test_a_job_that_is_bound_elsewhere_is_not_saved_with_its_stale_model(path):
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    so.save(so.SGD(model.parameters(), kernel="portable"), path, model=model)
    job = so.load(path, kernel="portable")
    job.bind(list(other.parameters()))
    with pytest.raises(ValueError, match=r"parameter 0 is not that of the job's model.*pass model="):
        so.save(job, path)
    so.save(job, path, model=other)
    torch.testing.assert_close(so.load(path, kernel="portable")(torch.ones(2)), other(torch.ones(2)))


# It dies as it flushes the new file.
KILLED = """
import os, signal, sys, torch, scriptoptim as so
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGTERM)
so.save(so.SGD([torch.ones(3)], kernel="portable"), sys.argv[1])
"""


def test_the_next_save_clears_up_after_one_that_was_killed(path):
    before = path.read_bytes()
    assert subprocess.run([sys.executable, "-c", KILLED, path], check=False, timeout=200).returncode == -15
    assert (path.read_bytes(), len(os.listdir(path.parent))) == (before, 2)
    so.save(small(), path)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("stepped", ["optimizer", "its module", "artifact"])
def test_a_save_beside_a_stepping_thread_has_whole_steps(stepped, kernel):
    opt = so.SGD([torch.zeros(20_000) for _ in range(30)], lr=1.0, kernel=kernel)
    source = reloaded(opt, kernel) if stepped == "artifact" else opt
    target, grads, done = opt.module if stepped == "its module" else source, [torch.ones(20_000)] * 30, []

    def step_on():
        while not done:
            target.step(grads=grads)
            time.sleep(1e-4)

    with ThreadPoolExecutor(1) as pool:
        stepping = pool.submit(step_on)
        try:
            files = [reloaded(source, "portable") for _ in range(5)]
        finally:
            done.append(True)
        stepping.result()
    for file in files:
        assert torch.cat(file.params()).unique().tolist() == [-described(file)["steps"]]
    assert described(files[-1])["steps"] > described(files[0])["steps"]
