"""The package as a stranger gets it: from a wheel, an sdist or a git URL, in an environment of its own."""

import json
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from reference import LONG, source_of
from runner_support import classifier, examples, save_data, save_job, train, unprivileged

import scriptoptim as so
from scriptoptim._native import cpu, kernels, places
from scriptoptim._sdk.makers import built_in_specs

ROOT = Path(__file__).parents[2]
PIP_OFFLINE = [
    "--no-deps",
    "--no-index",
    "--no-build-isolation",
    "--no-cache-dir",
    "--disable-pip-version-check",
]

STEP = """
import sys, torch, scriptoptim as so
assert so.__file__.startswith(sys.prefix), so.__file__
ours, theirs = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
opt, reference = so.Adam([ours], lr=0.1), torch.optim.Adam([theirs], lr=0.1)
for _ in range(3):
    ours.grad = theirs.grad = torch.randn(3)
    opt.step(), reference.step()
torch.testing.assert_close(ours, theirs)
print(opt.kernel)
"""


def call(*arguments, cwd, status=0, **variables):
    hidden = ("PYTHONPATH", "SCRIPTOPTIM_KERNEL")
    env = {name: str(value) for name, value in (os.environ | variables).items() if name not in hidden}
    result = subprocess.run(arguments, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository with this tree's files, so that building leaves nothing in the real one."""
    folder = tmp_path_factory.mktemp("checkout") / "scriptoptim"
    shutil.copytree(
        ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    )
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        call(*git, *arguments, cwd=folder)
    return folder


def built(checkout, kind):
    build = f"from setuptools import build_meta; print(build_meta.build_{kind}('dist'))"
    return checkout / "dist" / call(sys.executable, "-c", build, cwd=checkout).stdout.splitlines()[-1]


@pytest.fixture(scope="module")
def wheel(checkout):
    return built(checkout, "wheel")


def packages_of(environment):
    return Path(sysconfig.get_path("purelib", "posix_prefix", {"base": environment}))


def installed(folder, requirement):
    """The `bin` of a new environment that has the package, and borrows torch from this one."""
    venv.create(folder, symlinks=True)
    # A folder named here has its own .pth files ignored, so an editable install of the checkout stays unseen.
    (packages_of(folder) / "borrowed.pth").write_text(str(Path(torch.__file__).parent.parent))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    call(*pip, "install", *PIP_OFFLINE, "--ignore-installed", requirement, cwd=folder)
    return folder / "bin"


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return installed(tmp_path_factory.mktemp("wheel"), wheel)


def files_in(folder, prefix):
    found = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {f"{prefix}/{path.relative_to(folder)}" for path in found}


def sources():
    found = files_in(ROOT / "runtime", "scriptoptim") | files_in(ROOT / "scripted", "scriptoptim/scripted")
    return found - {"scriptoptim/launcher/__init__.py"}


def test_the_wheel_holds_the_sources_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert wheel.name.endswith("-py3-none-any.whl")
    assert {"scriptoptim/py.typed", "scriptoptim/cpp/main.cpp"} <= names
    assert names == sources() | {"_scriptoptim_run/__init__.py"}


def readme_example():
    blocks = re.findall(r"(?<!not run -->\n)```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    return "\n".join(blocks)


@pytest.fixture
def cache(runner, tmp_path):
    """A cache that borrows what is slow to compile. A build must still compile one file, and link."""
    shared, own = places.cache_dir().parent, tmp_path / "cache"
    kernel = kernels.build_kernel(source_of(so.AdamW([torch.ones(1)], kernel="portable")))
    objects = [path for path in (shared / "objects").glob("*.o") if not path.name.startswith("main-")]
    for path in (*places.cache_dir().glob("*.so"), kernel, *objects):
        link = own / path.relative_to(shared)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return own


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_other_sources_install_what_the_wheel_does(checkout, from_wheel, tmp_path, source):
    requirement = built(checkout, "sdist") if source == "sdist" else f"git+{checkout.as_uri()}"
    for tools in (installed(tmp_path / "venv", requirement), from_wheel):
        assert files_in(packages_of(tools.parent) / "scriptoptim", "scriptoptim") == sources()
        assert (tools / "scriptoptim").exists() and (tools / "scriptoptim-run").exists()


def test_the_readme_s_example_runs_and_its_job_builds_and_trains(from_wheel, cache, tmp_path):
    tools = from_wheel
    place = {"cwd": tmp_path, "SCRIPTOPTIM_CACHE": cache}
    result = call(tools / "python", "-W", "error", "-c", readme_example() + STEP, **place)
    assert result.stdout.splitlines()[-1] == "native"
    data = save_data(tmp_path / "data.pt", examples())
    result = call(tools / "scriptoptim-run", "train", "job.pt", "--data", data, "--out", "out.pt", **place)
    assert "[1/3] compiling main" in result.stderr and '"kernel": "native"' in result.stdout
    result = call(tools / "scriptoptim", "build", "job.pt", **place)
    runner = Path(result.stdout.splitlines()[-1])
    assert "compiling" not in result.stderr and runner.is_relative_to(cache)
    last = train(runner, tmp_path / "job.pt", data, tmp_path / "out.pt")[-1]
    assert (last["kernel"], last["finished"]) == ("native", True)


@pytest.mark.parametrize("lack", ["no C++ compiler", "cannot write to the cache"])
def test_runs_portable_and_build_says_what_is_missing(from_wheel, tmp_path, lack):
    place = {"cwd": tmp_path, "SCRIPTOPTIM_CACHE": tmp_path / "cache"}
    if "compiler" in lack:
        place |= {"PATH": from_wheel, "CXX": ""}
    else:
        (tmp_path / "cache").mkdir(0o555)
    result = call(*unprivileged(from_wheel / "python", "-W", "error", "-c", STEP), **place)
    assert result.stdout == "portable\n" and lack in result.stderr
    for command in ([from_wheel / "scriptoptim", "build"], [from_wheel / "scriptoptim-run", "--help"]):
        errors = call(*unprivileged(*command), status=1, **place).stderr
        assert lack in errors and len(errors.splitlines()) == 1


ON_SHARDS = """
import json, torch, torch.distributed as dist, scriptoptim as so
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
param = distribute_tensor(torch.ones(4, 3), init_device_mesh("cpu", (1,)), [Shard(0)])
param.grad = torch.ones_like(param)
opt = so.LARS([param], kernel="native")
opt.step()
print(json.loads(opt.module.describe())["last_step"])
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def compiled_wheel(tmp_path_factory):
    """That of tools/wheel. Each rule's kernels take seconds, so only the long tests have them all."""
    folder, main = tmp_path_factory.mktemp("dist"), runpy.run_path(str(ROOT / "tools/build_wheel.py"))["main"]
    specs = {
        name: spec for name, spec in built_in_specs().items() if LONG or name in ("Adam", "LARS", "Muon")
    }
    main(folder, specs)
    (wheel,) = folder.iterdir()
    return wheel


@pytest.fixture
def bare(compiled_wheel, tmp_path):
    """The commands of that wheel, and a place with no compiler and no cache."""
    tools = installed(tmp_path / "venv", compiled_wheel)
    return tools, {"cwd": tmp_path, "SCRIPTOPTIM_CACHE": tmp_path / "cache", "PATH": tools, "CXX": ""}


def test_the_compiled_wheel_is_for_this_platform_and_has_its_licences(compiled_wheel):
    assert re.search(rf"-py3-none-manylinux_2_\d+_{platform.machine()}\.whl$", compiled_wheel.name)
    with zipfile.ZipFile(compiled_wheel) as archive:
        built = {name.split("/", 3)[3]: name for name in archive.namelist() if "/_built/" in name}
        assert {"licences/scriptoptim/LICENSE", "licences/torch/LICENSE", "libscriptoptim_cuda.so"} <= set(
            built
        )
        sets = {name.removesuffix(".so").rpartition("-")[2] for name in built if name.startswith("kernels/")}
        assert sets == set(cpu.INSTRUCTION_SETS)
        assert not [name for name in built.values() if os.fsencode(places.TORCH) in archive.read(name)]


def test_the_compiled_wheel_compiles_and_writes_nothing(bare, tmp_path):
    tools, place = bare
    before = files_in(tools.parent, "")
    result = call(tools / "python", "-W", "error", "-c", readme_example() + STEP, **place)
    assert (result.stdout, result.stderr) == ("native\n", "")
    assert call(tools / "python", "-c", STEP, ATEN_CPU_CAPABILITY="default", **place).stdout == "native\n"
    result = call(tools / "python", "-c", ON_SHARDS, GLOO_SOCKET_IFNAME="lo", **place)
    assert result.stdout.splitlines()[-1] == "{'native': 1, 'portable': 0}"

    flags = ["--data", save_data(tmp_path / "data.pt", examples()), "--out", "out.pt", "--kernel", "native"]
    result = call(tools / "scriptoptim-run", "train", "job.pt", *flags, PYTHONPROFILEIMPORTTIME=1, **place)
    assert json.loads(result.stdout.splitlines()[-1])["last_step"] == {"native": 2, "portable": 0}
    assert "scriptoptim._native.places" in result.stderr and not re.search(r"\| +torch$", result.stderr, re.M)
    assert (
        "nowhere.pt"
        in call(tools / "scriptoptim-run", "train", "nowhere.pt", *flags, status=2, **place).stderr
    )
    assert not (tmp_path / "cache").exists() and files_in(tools.parent, "") == before


def test_the_compiled_wheel_s_runner_gets_other_kernels_from_the_cache(bare, tmp_path):
    tools, place = bare
    flags = ["--data", save_data(tmp_path / "data.pt", examples()), "--out", "out.pt", "--kernel", "native"]
    adam = save_job(tmp_path / "adam.pt", classifier())
    sgd = save_job(tmp_path / "sgd.pt", classifier(), rule=so.SGD)
    compiling = "import scriptoptim as so; so.load('sgd.pt', kernel='native')"
    call(tools / "python", "-c", compiling, **place | {"PATH": os.environ["PATH"]})
    for job in (sgd, adam):
        call(tools / "scriptoptim-run", "train", job, *flags, **place)

    runner = Path(call(tools / "scriptoptim", "build", adam, **place).stdout.strip())
    assert train(runner, adam, tmp_path / "data.pt", tmp_path / "out.pt")[-1]["kernel"] == "native"
    assert (runner.parent / "libscriptoptim.so").exists()


def test_the_compiled_wheel_loads_nothing_on_another_torch(bare):
    tools, place = bare
    (built,) = (packages_of(tools.parent) / "scriptoptim" / "_built").iterdir()
    built.rename(built.with_name(built.name.replace(torch.__version__, "2.0.1")))
    result = call(tools / "python", "-c", STEP, **place)
    assert result.stdout == "portable\n" and "The wheel is for torch 2.0.1, not " in result.stderr
    assert "no C++ compiler" in call(tools / "scriptoptim-run", "--help", status=1, **place).stderr
    place |= {"SCRIPTOPTIM_CACHE": places.cache_dir().parent}
    assert call(tools / "python", "-c", STEP, **place).stdout == "native\n"
