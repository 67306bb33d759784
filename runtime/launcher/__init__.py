"""The `scriptoptim-run` command. It finds the C++ runner and becomes it, so no Python stays behind.

This is installed as a package of its own, `_scriptoptim_run`, since importing scriptoptim imports torch.
"""

import importlib.util
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _build() -> Path:
    import logging

    from scriptoptim._native.errors import BuildError
    from scriptoptim._runner.build import build_runner

    logging.basicConfig(format="%(message)s")
    logging.getLogger("scriptoptim").setLevel(logging.INFO)
    try:
        return build_runner()
    except BuildError as error:
        sys.exit(f"scriptoptim-run: cannot build the runner: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> NoReturn:
    # The package's modules can now be imported, and its `__init__` has not run.
    spec = importlib.util.find_spec("scriptoptim")
    assert spec is not None
    sys.modules["scriptoptim"] = importlib.util.module_from_spec(spec)
    from scriptoptim._native import places

    # The cache's comes first: beside it are the kernels of users' own rules too.
    runner, shipped = places.runner_dir() / places.RUNNER, places.shipped_dir() / places.RUNNER
    if not os.path.exists(runner) and shipped.exists():
        runner = shipped
        folders = [str(places.TORCH / "lib"), os.environ.get("LD_LIBRARY_PATH")]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    elif not os.path.exists(runner):
        runner = _build()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(runner, [str(runner), *sys.argv[1:]])
