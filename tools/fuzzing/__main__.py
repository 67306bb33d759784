"""Fuzzes the runner's readers with libFuzzer, under the address and undefined-behaviour sanitizers."""

import argparse
import collections
import io
import os
import subprocess
import zipfile
from pathlib import Path

import torch
from safetensors.torch import save

from scriptoptim._native import places, toolchain

_OUT = Path(__file__).parents[2] / "build" / "fuzz"
_SOURCES = ["formats/*.cpp", "data/shard.cpp", "data/mapping.cpp", "common/output.cpp"]
_SOURCES += [f"embed/{name}.cpp" for name in ("archive", "atomic_file", "checksums", "message")]
_FLAGS = ["-O1", "-g1", "-DNDEBUG", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
# This check needs type information that libtorch does not export.
_FLAGS += ["-fno-sanitize=vptr"]


def _build() -> Path:
    sources = [path for pattern in _SOURCES for path in sorted(places.SOURCES.glob(pattern))]
    harness = Path(__file__).with_name("readers.cpp")
    inputs = [harness, Path(__file__), *sources, *places.SOURCES.glob("[fd]*/*.h")]
    program = _OUT / f"readers-{places.digest(inputs, torch.__version__)}"
    if not program.exists():
        includes = [argument for source in sources for argument in ("-include", source)]
        libraries = [*toolchain.link_flags(), f"-Wl,-rpath,{places.TORCH / 'lib'}"]
        compiler = [os.environ.get("CXX", "clang++"), *toolchain.compile_flags(), *_FLAGS]
        subprocess.run([*compiler, *includes, harness, "-o", program, *libraries], check=True)
    return program


def _records(value: object, protocol: int) -> dict[str, bytes]:
    torch.save(value, file := io.BytesIO(), pickle_protocol=protocol)
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _archive(records: dict[str, bytes], compression: int) -> bytes:
    """With no checksums, so that a change gets further."""
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, contents in records.items():
            archive.writestr(name, contents)
            archive.getinfo(name).CRC = 0
    return file.getvalue()


def _seeds() -> dict[str, list[bytes]]:
    table = torch.arange(12.0).view(3, 4)
    plain = {"x": table, "é\n😀": table[:, 0].to(torch.uint16), "none": table[:, :0].bfloat16()}
    views = [
        torch.nn.Parameter(table.T[1:]),
        torch.complex(table, table).conj(),
        table[:1, None].expand(3, 2, 4),
    ]
    values = [table, plain, views, collections.OrderedDict(x=table, text=["a", 1.5, None, 2**40, {1}, b"a"])]
    saved = [_records(value, protocol) for value in values for protocol in (0, 1, 2, 5)]
    pairs = {"pairs": torch.ones(2, 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}
    return {
        "safetensors": [save(plain, metadata={"a": "b"}), save(pairs)],
        "pickle": [records["archive/data.pkl"] for records in saved],
        "archive": [
            _archive(records, how) for records in saved for how in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/fuzz", description=__doc__)
    parser.add_argument("formats", nargs="*", help="any of safetensors, pickle and archive (default: all)")
    parser.add_argument("--seconds", type=int, default=300, help="for each format (default: %(default)s)")
    args, seeds = parser.parse_args(), _seeds()
    if unknown := set(args.formats) - set(seeds):
        parser.error(f"no format is called {', '.join(sorted(unknown))}")
    for name in args.formats or seeds:
        (corpus := _OUT / name).mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(seeds[name]):
            (corpus / f"seed{index}").write_bytes(seed)
        flags = [
            f"-max_total_time={args.seconds}",
            "-timeout=5",
            f"-artifact_prefix={_OUT}/",
            "-print_final_stats=1",
        ]
        subprocess.run([_build(), corpus, *flags], check=True)


if __name__ == "__main__":
    main()
