"""Links the embedding library and the runner, in a folder of the cache."""

from collections.abc import Sequence
from pathlib import Path

from scriptoptim._native import kernels, toolchain
from scriptoptim._runner.objects import compile_objects, object_path

RUNNER = "scriptoptim-run"
LIBRARY = "libscriptoptim.so"


def _sources(*folders: str) -> list[Path]:
    return [source for folder in folders for source in sorted((toolchain.SOURCES / folder).glob("*.cpp"))]


def _folder(kind: str, sources: Sequence[Path]) -> Path:
    # What is linked remembers where torch is, so each installation of it has a folder of its own.
    key = toolchain.digest([Path(__file__)], str(toolchain.TORCH), *(object_path(s).name for s in sources))
    return toolchain.cache_dir() / f"{kind}-{key}"


def _link(sources: Sequence[Path], output: Path, search: Sequence[str | Path], *flags: str) -> None:
    compile_objects(sources)
    objects = [object_path(source) for source in sources]
    # An RPATH, unlike a RUNPATH, also serves the libraries' own needs, and wins over another libtorch
    # on LD_LIBRARY_PATH.
    rpath = ["-Wl,--disable-new-dtags", "-Xlinker", "-rpath=" + ":".join(map(str, search))]
    libraries = [kernels.build_library(), *toolchain.link_flags(), "-ldl", "-pthread"]
    toolchain.run_compiler([*flags, *objects, "-o", output, *rpath, *libraries])


def _cached(kind: str, name: str, sources: Sequence[Path], *flags: str) -> Path:
    target = _folder(kind, sources) / name
    kernels.build_library()
    if not target.exists():
        with toolchain.building(target) as partial:
            if partial is not None:
                _link(sources, partial, ["$ORIGIN/..", toolchain.TORCH / "lib"], *flags)
    return target


def build_runner() -> Path:
    """The path of `scriptoptim-run`, which is built if the cache lacks it."""
    return _cached("runner", RUNNER, _sources("server", "runner", "embed"))
