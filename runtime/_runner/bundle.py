"""Gathers the runner and all that it loads in a folder that can be moved to a machine with no Python."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from scriptoptim._runner import shipping
from scriptoptim._runner.build import RUNNER, build_movable_runner, build_runner

_LIBRARIES = "lib"


def check_names(artifacts: Sequence[Path]) -> None:
    """Raises ValueError if one would take another file's place."""
    names = [RUNNER, _LIBRARIES]
    for artifact in artifacts:
        if artifact.name in names:
            raise ValueError(f"cannot bundle {artifact}: the bundle already has a '{artifact.name}'")
        names.append(artifact.name)


def write_bundle(folder: Path, artifacts: Sequence[Path], kernels: Iterable[Path], gpu: bool) -> Path:
    """Returns the path of the bundle's runner. A failure leaves nothing behind."""
    libraries = folder / _LIBRARIES
    copies = {libraries / name: path for name, path in shipping.needed_libraries(build_runner(), gpu).items()}
    copies |= {libraries / "kernels" / kernel.name: kernel for kernel in kernels}
    # Last, so that a bundle that has a runner is whole.
    copies[folder / RUNNER] = build_movable_runner()
    with shipping.filling(folder):
        for artifact in artifacts:
            shutil.copy(artifact, folder / artifact.name)
        shipping.copy_stripped(copies)
    return folder.absolute() / RUNNER
