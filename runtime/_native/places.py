"""Where the sources, torch and all that is compiled lie. It does not import torch, which takes a second."""

import functools
import hashlib
import importlib.util
import os
import platform
import runpy
from collections.abc import Iterable
from pathlib import Path


def _folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named '{package}'", name=package)
    return Path(spec.origin).parent


PACKAGE = Path(__file__).parent.parent
SOURCES = PACKAGE / "cpp"
TORCH = _folder_of("torch")
# What tools/wheel has compiled, laid out as the cache is.
SHIPPED = PACKAGE / "_built"
RUNNER = "scriptoptim-run"


def digest(files: Iterable[Path], *facts: str) -> str:
    """A short hash of the files' contents and of `facts`."""
    parts = [path.read_bytes() for path in sorted(files)] + [fact.encode() for fact in facts]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


@functools.cache
def key() -> str:
    """Names this build of torch, this kind of machine and these sources."""
    # The compiler is left out, so that what is built still serves a process that has none.
    version = TORCH / "version.py"
    sources = [*(SOURCES / "native").rglob("*.*"), *Path(__file__).parent.glob("*.py")]
    name = runpy.run_path(str(version))["__version__"]
    return f"torch-{name}-{platform.machine()}-{digest(sources, digest([version]))}"


def shipped_dir() -> Path:
    """It exists only in a wheel that was built for this torch."""
    return SHIPPED / key()


def cache_dir() -> Path:
    """It may not exist yet."""
    root = os.environ.get("SCRIPTOPTIM_CACHE") or os.path.join(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "scriptoptim"
    )
    return Path(os.path.abspath(os.path.expanduser(root))) / key()


@functools.cache
def _runner_key() -> str:
    scripts = _folder_of("scriptoptim.scripted")
    inputs = [*SOURCES.rglob("*.*"), *(PACKAGE / "_runner").glob("*.py")]
    return digest(inputs, digest([scripts / "tensors.py", *scripts.glob("parallel/*.py")]), str(TORCH))


def runner_dir() -> Path:
    """It links to torch's libraries, so each installation of torch has its own."""
    return cache_dir() / f"runner-{_runner_key()}"
