"""The `scriptoptim` command."""

import argparse
import json
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from scriptoptim._artifact import engine_of, load
from scriptoptim._native import kernels
from scriptoptim._native.toolchain import BuildError
from scriptoptim._optim import BUILT_IN
from scriptoptim._runner import build, bundle, summary

_log = logging.getLogger("scriptoptim")


class _InputError(Exception):
    """Gives status 2, as in the runner."""


def _open(path: Path) -> Any:
    try:
        return load(path, kernel="portable", map_location="cpu")
    except OSError as error:
        raise _InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, RuntimeError) as error:
        raise _InputError(error) from None


def _built_in_modules() -> dict[str, Any]:
    faces: Mapping[str, Callable[..., Any]] = BUILT_IN
    # A matrix, which every rule takes. The kernel does not depend on the parameters or the options.
    return {name: face([torch.zeros(2, 2)], kernel="portable").module for name, face in faces.items()}


def _build_kernels(modules: dict[str, Any]) -> list[Path]:
    built = []
    for name, module in modules.items():
        try:
            built.append(kernels.build_kernel(engine_of(module)))
            _log.info("%s: native kernel", name)
        except kernels.NotElementwise as error:
            _log.info("%s: stays portable: %s", name, error)
    return built


def _build(arguments: argparse.Namespace) -> None:
    artifacts = list(dict.fromkeys(arguments.artifacts))
    modules = {str(path): _open(path) for path in artifacts}
    if arguments.bundle is not None:
        try:
            bundle.check_bundle(arguments.bundle, artifacts)
        except ValueError as error:
            raise _InputError(error) from None
    runner = build.build_runner()
    build.build_package()
    built = _build_kernels(modules or _built_in_modules())
    print(runner if arguments.bundle is None else bundle.write_bundle(arguments.bundle, artifacts, built))


def _inspect(arguments: argparse.Namespace) -> None:
    facts = summary.summarise(_open(arguments.artifact), arguments.artifact)
    print(json.dumps(facts) if arguments.json else summary.readable(facts))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scriptoptim", description="Builds for, and looks into, saved optimizers."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    about = "build the C++ runner, the embedding library and native kernels, and print the runner's path"
    command = commands.add_parser("build", help=about, description=about)
    command.set_defaults(run=_build)
    command.add_argument(
        "artifacts",
        nargs="*",
        type=Path,
        metavar="ARTIFACT",
        help="whose kernels to build (default: every rule's)",
    )
    command.add_argument(
        "--bundle",
        type=Path,
        metavar="DIR",
        help="also gather it all in a new folder that runs with no Python",
    )

    about = "show an artifact's rule, options, schedule, steps and sizes"
    command = commands.add_parser("inspect", help=about, description=about)
    command.set_defaults(run=_inspect)
    command.add_argument("artifact", type=Path, metavar="ARTIFACT")
    command.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    _log.setLevel(logging.INFO)
    try:
        arguments.run(arguments)
    except (_InputError, BuildError, OSError) as error:
        print(f"scriptoptim: {error}", file=sys.stderr)
        return 2 if isinstance(error, _InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0
