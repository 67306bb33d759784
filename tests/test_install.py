"""The package as a stranger gets it: from a wheel, an sdist or a git URL, in an environment of its own."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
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
so.save(opt, "stepped.pt")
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
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "test"]):
        call(*git, *arguments, cwd=folder)
    return folder


def built(checkout, kind):
    build = f"from setuptools import build_meta; print(build_meta.build_{kind}('dist'))"
    return checkout / "dist" / call(sys.executable, "-c", build, cwd=checkout).stdout.splitlines()[-1]


@pytest.fixture(scope="module")
def wheel(checkout):
    return built(checkout, "wheel")


def installed(folder, requirement):
    """The `bin` of a new environment that has the package, and borrows torch from this one."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
    # A folder named here has its own .pth files ignored, so an editable install of the checkout stays unseen.
    (packages / "borrowed.pth").write_text(str(Path(torch.__file__).parent.parent))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    call(*pip, "install", *PIP_OFFLINE, "--ignore-installed", requirement, cwd=folder)
    return folder / "bin"


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return installed(tmp_path_factory.mktemp("wheel"), wheel)


def test_the_wheel_holds_the_sources_and_nothing_else(wheel):
    def files(folder, name):
        found = [
            path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts
        ]
        return {f"{name}/{path.relative_to(ROOT / folder)}" for path in found}

    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert wheel.name.endswith("-py3-none-any.whl")
    assert {"scriptoptim/py.typed", "scriptoptim/cpp/runner/main.cpp"} <= names
    assert names == files("runtime", "scriptoptim") | files("scripted", "scriptoptim/scripted")


def readme_example():
    blocks = re.findall(r"(?<!not run -->\n)```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    return "\n".join(blocks)


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_steps_and_builds(request, checkout, runner, tmp_path, source):
    if source == "wheel":
        tools = request.getfixturevalue("from_wheel")
    else:
        requirement = built(checkout, "sdist") if source == "sdist" else f"git+{checkout.as_uri()}"
        tools = installed(tmp_path / "venv", requirement)
    result = call(tools / "python", "-W", "error", "-c", readme_example() + STEP, cwd=tmp_path)
    assert result.stdout.splitlines()[-1] == "native"
    # The path is a hash of all the C++, so the same path shows that none is missing.
    assert call(tools / "scriptoptim", "build", "stepped.pt", cwd=tmp_path).stdout.splitlines()[-1] == str(
        runner
    )


@pytest.mark.parametrize("lack", ["no C++ compiler", "cannot write to the cache"])
def test_runs_portable_and_build_says_what_is_missing(from_wheel, tmp_path, lack):
    if "compiler" in lack:
        variables = {"PATH": from_wheel, "CXX": "", "SCRIPTOPTIM_CACHE": tmp_path / "cache"}
    else:
        # Permissions do not stop root, but nobody can make a folder inside a file.
        (tmp_path / "file").touch()
        variables = {"SCRIPTOPTIM_CACHE": tmp_path / "file" / "cache"}
    assert (
        call(from_wheel / "python", "-W", "error", "-c", STEP, cwd=tmp_path, **variables).stdout
        == "portable\n"
    )
    errors = call(from_wheel / "scriptoptim", "build", cwd=tmp_path, status=1, **variables).stderr
    assert lack in errors and len(errors.splitlines()) == 1
