"""The `scriptoptim` command."""

import argparse
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from scriptoptim._artifact import load
from scriptoptim._facts import Source, sources_of
from scriptoptim._native import kernels
from scriptoptim._native.errors import BuildError, NoKernel
from scriptoptim._runner import build, bundle, shipping, summary
from scriptoptim._sdk.folder import write_sdk
from scriptoptim._sdk.makers import built_in_templates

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


def _sources(modules: dict[str, Any]) -> Iterator[tuple[str, Source]]:
    for name, module in modules.items():
        sources = sources_of(module)
        for place, source in enumerate(sources):
            yield (name if len(sources) == 1 else f"{name}, part {place}"), source


def _build_kernels(sources: dict[str, Source]) -> list[Path]:
    built = []
    for name, source in sources.items():
        try:
            built.append(kernels.build_kernel(source))
            _log.info("%s: native kernel: loaded and tried, for %s", name, built[-1].stem.rpartition("-")[2])
        except NoKernel as error:
            _log.info("%s: stays portable: %s", name, error)
    return built


def _build(arguments: argparse.Namespace) -> None:
    artifacts = list(dict.fromkeys(arguments.artifacts))
    sources = dict(_sources({str(path): _open(path) for path in artifacts}))
    folder = arguments.bundle or arguments.sdk
    if arguments.gpu and folder is None:
        raise _InputError("--gpu says what a bundle or an SDK holds: pass --bundle DIR or --sdk DIR too")
    try:
        if folder is not None:
            shipping.check_folder(folder, arguments.gpu)
        if arguments.bundle is not None:
            bundle.check_names(artifacts)
    except ValueError as error:
        raise _InputError(error) from None
    if arguments.sdk is not None:
        print(write_sdk(folder, sources, arguments.gpu))
        return
    runner = build.build_runner()
    build.build_package()
    built = _build_kernels(
        sources or {name: template.part for name, template in built_in_templates().items()}
    )
    print(runner if folder is None else bundle.write_bundle(folder, artifacts, built, arguments.gpu))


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
    folder = command.add_mutually_exclusive_group()
    folder.add_argument(
        "--bundle",
        type=Path,
        metavar="DIR",
        help="also gather it all in a new folder that runs with no Python",
    )
    folder.add_argument(
        "--sdk",
        type=Path,
        metavar="DIR",
        help="instead, make a new folder with which C and C++ make any built-in optimizer",
    )
    command.add_argument("--gpu", action="store_true", help="put torch's GPU libraries into that folder too")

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
