"""The `scriptoptim-run` command. It finds the C++ runner and becomes it, so no Python stays behind.

This is installed as a package of its own, `_scriptoptim_run`, since importing scriptoptim imports torch.
"""

import glob
import importlib.util
import os
import sys
from pathlib import Path
from typing import NoReturn


def _build(spare: Path) -> Path:
    import logging

    from scriptoptim._native.errors import BuildError
    from scriptoptim._runner.build import build_runner

    logging.basicConfig(format="%(message)s")
    logging.getLogger("scriptoptim").setLevel(logging.INFO)
    try:
        return build_runner()
    except BuildError as error:
        if spare.exists():
            return spare
        sys.exit(f"scriptoptim-run: cannot build the runner: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> NoReturn:
    # The package's modules can now be imported, and its `__init__` has not run.
    spec = importlib.util.find_spec("scriptoptim")
    assert spec is not None
    sys.modules["scriptoptim"] = importlib.util.module_from_spec(spec)
    from scriptoptim._native import places

    runner, shipped = places.runner_dir() / places.RUNNER, places.shipped_dir() / places.RUNNER
    if not os.path.exists(runner):
        # A wheel's runner sees only the wheel's kernels. Its copy in the cache sees users' own too.
        serves = shipped.exists() and not glob.glob("kernels/*.so", root_dir=places.cache_dir())
        runner = shipped if serves else _build(spare=shipped)
    if runner == shipped:
        folders = [str(places.TORCH / "lib"), os.environ.get("LD_LIBRARY_PATH")]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    os.execv(runner, [str(runner), *sys.argv[1:]])
