"""Gathers the runner and all that it loads in a folder that can be moved to a machine with no Python."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from scriptoptim._native import cache
from scriptoptim._native.places import RUNNER
from scriptoptim._runner import licences, shipping
from scriptoptim._runner.build import build_runner

_LIBRARIES, _LICENCES = "lib", "licences"


def check_names(artifacts: Sequence[Path]) -> None:
    """Raises ValueError if one would take another file's place."""
    names = [RUNNER, _LIBRARIES, _LICENCES]
    for artifact in artifacts:
        if artifact.name in names:
            raise ValueError(f"cannot bundle {artifact}: the bundle already has a '{artifact.name}'")
        names.append(artifact.name)


def write_bundle(folder: Path, artifacts: Sequence[Path], kernels: Iterable[Path], gpu: bool) -> Path:
    """Returns the path of the bundle's runner. A failure leaves nothing behind."""
    libraries, runner = folder / _LIBRARIES, build_runner()
    needed = shipping.needed_libraries(runner, gpu)
    if gpu:
        needed[cache.CUDA_LIBRARY] = cache.build_cuda_library()
    copies = {libraries / name: path for name, path in needed.items()}
    copies |= {libraries / "kernels" / kernel.name: kernel for kernel in kernels}
    copies[folder / RUNNER] = runner  # Last, so that a bundle that has a runner is whole.
    with shipping.filling(folder):
        licences.write_licences(folder / _LICENCES, needed)
        for artifact in artifacts:
            shutil.copy(artifact, folder / artifact.name)
        shipping.copy_stripped(copies)
    return folder.absolute() / RUNNER
