"""The runner's readers: safetensors against its package and its specification, limits, and other formats."""

import collections
import datetime
import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
import safetensors
import torch
from runner_support import assert_identical, report, run, save_data, save_job, traced
from safetensors.torch import load, load_file, save_file
from torch import nn

import scriptoptim as so
from scriptoptim.scripted import jit

NAMES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float4_e2m1fn_x2 float8_e4m3fn
float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float16 bfloat16 float32 float64 complex64"""
DTYPES = [getattr(torch, name) for name in NAMES.split()]


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(1))

    def forward(self, *columns):
        return columns


def save_echo(path, count):
    model = traced(Echo(), *torch.ones(count, 1))
    so.save(so.SGD(model.parameters(), kernel="portable"), path, model=model)
    return path


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    return save_echo(tmp_path_factory.mktemp("echo") / "job.pt", 1)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


def any_bits(dtype):
    return torch.randint(2 if dtype == torch.bool else 256, (5, 3 * dtype.itemsize), dtype=torch.uint8).view(
        dtype
    )


def test_every_dtype_is_read(runner, out, tmp_path):
    columns = {f'tête "{dtype}" \\ 😀': any_bits(dtype) for dtype in DTYPES}
    save_file(columns, data := tmp_path / "data.safetensors", metadata={"made by": "a test"})
    job = save_echo(tmp_path / "job.pt", len(columns))
    report(
        runner,
        "predict",
        job,
        "--data",
        data,
        "--columns",
        ",".join(columns),
        "--out",
        out,
        "--batch-size",
        2,
    )
    outputs = load_file(out)
    for index, given in enumerate(columns.values()):
        # Nothing can be made of 4-bit floats, so the floats stay as they are. Integers become indices.
        found = outputs[f"output.{index}"]
        assert found.dtype == given.dtype or not given.is_floating_point()
        assert_identical(found.view(torch.uint8), given.to(found.dtype).view(torch.uint8))


def test_every_dtype_is_written(runner, out, tmp_path):
    model = nn.Linear(1, 1)
    for index, dtype in enumerate(DTYPES):
        model.register_buffer(f"buffer{index}", any_bits(dtype))
    model.register_buffer("strided", torch.randn(4, 6).T[::2])
    model.register_buffer("none", torch.ones(0, 3))
    report(runner, "export", save_job(tmp_path / "job.pt", model), "--out", out)
    exported = load_file(out)
    assert exported.keys() == model.state_dict().keys()
    for name, tensor in model.state_dict().items():
        assert exported[name].dtype == tensor.dtype
        assert_identical(exported[name].view(torch.uint8), tensor.contiguous().view(torch.uint8))


VALUES = torch.arange(6.0).view(3, 2)
BYTES = VALUES.numpy().tobytes()
X = '"x":{"dtype":"F32","shape":[3,2],"data_offsets":[0,24]}'


def by_hand(header, data=BYTES):
    header = header if isinstance(header, bytes) else header.encode()
    return struct.pack("<Q", len(header)) + header + data


def with_others(members, data=BYTES):
    return by_hand(f"{{{X},{members}}}", data)


def tensor(name, dtype, shape, start, end):
    return f"{json.dumps(name)}:{json.dumps({'dtype': dtype, 'shape': shape, 'data_offsets': [start, end]})}"


VALID = {
    "unaligned, with escapes and white space": by_hand(
        "{\n\t" + X.replace('"x"', '"\\u0078" ') + "\r\n}    "
    ),
    "white space before the header": by_hand(f" \r\n\t{{{X}}}"),
    "a length that begins as a zip file does": by_hand(f"{{{X}}}".ljust(0x4B50)),
    "a length that begins as a pickle does": by_hand(f"{{{X}}}".ljust(0x80)),
    "odd company": with_others(
        ",".join(
            [
                '"__metadata__":null',
                tensor("empty 😀", "F64", [0, 7], 24, 24),
                tensor("scalar", "U8", [], 24, 25)[:-1] + ',"more":[{"a":-1.5e3},true,null]}',
                tensor("six bits", "F6_E2M3", [4], 25, 28),
            ]
        ),
        BYTES + bytes(4),
    ),
}


def test_what_the_specification_allows(runner, echo, out, tmp_path):
    (folder := tmp_path / "shards").mkdir()
    for name, contents in VALID.items():
        assert bytes(dict(safetensors.deserialize(contents))["x"]["data"]) == BYTES
        (folder / name).write_bytes(contents)
    report(runner, "predict", echo, "--data", folder, "--columns", "x", "--out", out)
    assert_identical(load_file(out)["output.0"], VALUES.repeat(len(VALID), 1))


INVALID = {
    "limit of 100000000 bytes": struct.pack("<Q", 100_000_001) + b"{}",
    "cut short, within its header": with_others('"__metadata__":{}')[:30],
    "cut short: it has 23 bytes": by_hand(f"{{{X}}}", BYTES[:-1]),
    "too long: it has 25 bytes": by_hand(f"{{{X}}}", BYTES + b"\0"),
    "'y' overlaps another": with_others(tensor("y", "U8", [4], 22, 26), BYTES + bytes(2)),
    "'z' overlaps another, or leaves a gap": with_others(tensor("z", "U8", [1], 25, 26), BYTES + bytes(2)),
    "do not fit its shape": by_hand("{" + X.replace("[3,2]", "[3,3]") + "}"),
    "impossible shape": by_hand("{" + X.replace("[3,2]", f"[{2**62},{2**62}]") + "}"),
    "a whole number": by_hand("{" + X.replace("[3,2]", "[-3,-2]") + "}"),
    "unknown dtype 'F33'": by_hand("{" + X.replace("F32", "F33") + "}"),
    "must have a dtype": with_others('"y":{"shape":[]}'),
    "must have '\"'": with_others('"__metadata__":{"rows":3}'),
    "must have UTF-8": by_hand(f"{{{X}}}".encode().replace(b'"x"', b'"\xc0\x80"')),
    "must have nothing more": by_hand(f"{{{X}}}x"),
    "limit of 64 levels": by_hand("{" + X[:-1] + ',"more":' + "[" * 10**6 + "}}"),
}


def assert_refused(runner, echo, data, message):
    result = run([runner, "predict", echo, "--data", data, "--columns", "x", "--out", data.with_name("out")])
    assert result.returncode == 2 and f"cannot use {data} as data" in result.stderr, result.stderr
    assert message in result.stderr and not data.with_name("out").exists()


@pytest.mark.parametrize("message", INVALID)
def test_what_the_package_refuses(runner, echo, tmp_path, message):
    with pytest.raises(safetensors.SafetensorError):
        load(INVALID[message])
    (data := tmp_path / "data.safetensors").write_bytes(INVALID[message])
    assert_refused(runner, echo, data, message)


def saved_by(save, *arguments):
    save(file := io.BytesIO(), *arguments)
    return file.getvalue()


def with_pickle(pickled):
    """What torch.save writes, with another pickle, and compressed."""
    file = io.BytesIO()
    old = zipfile.ZipFile(io.BytesIO(saved_by(lambda file: torch.save({"x": VALUES}, file))))
    with old, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new:
        for name in old.namelist():
            new.writestr(name, pickled if pickled and name.endswith("data.pkl") else old.read(name))
    return file.getvalue()


OTHERS = {
    "'x' is listed twice": lambda: with_others(X),
    "npy file, not a PyTorch file or safetensors; read it with numpy.load": lambda: saved_by(np.save, VALUES),
    "npz file": lambda: saved_by(np.savez, VALUES),
    "CSV or other text, not a PyTorch file or safetensors; read it with pandas.read_csv": lambda: (
        "größe,y\r\n1,2\r\n".encode("utf-8-sig")
    ),
    "Parquet file, not a PyTorch file or safetensors; read it with pandas.read_parquet": lambda: (
        b"PAR1\x15\x04\x15\x30" + bytes(40) + b"PAR1"
    ),
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "limit of 64 levels of nesting": lambda: with_pickle(b"\x80\x02N" + b"\x85" * 10**6 + b"."),
    "limit of 5000000 values": lambda: with_pickle(
        b"\x80\x02(" + b"N" * 1000 + b"tq\0" + b"h\0Q" * 10**6 + b"."
    ),
    "limit of 10000 columns": lambda: with_pickle(pickle.dumps([None] * 10_001)),
    "limit of 100000000 bytes": lambda: with_pickle(bytes(100_000_001)),
}


@pytest.mark.parametrize("message", OTHERS)
def test_other_files_are_named_whatever_they_are_called(runner, echo, tmp_path, message):
    (data := tmp_path / "data.pt").write_bytes(OTHERS[message]())
    assert_refused(runner, echo, data, message)


@pytest.mark.parametrize("zip64", [False, True])
def test_records_of_impossible_sizes_are_not_allocated(runner, echo, out, tmp_path, monkeypatch, zip64):
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)

    def predict(suffix, padding=0, claimed=0):
        old = zipfile.ZipFile(io.BytesIO(with_pickle(None)))
        with old, zipfile.ZipFile(data := tmp_path / "data.pt", "w", zipfile.ZIP_DEFLATED) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name) + b" " * padding * name.endswith(suffix))
                new.getinfo(name).file_size += claimed * name.endswith(suffix)
                new.getinfo(name).CRC = 0
        return run([runner, "predict", echo, "--data", data, "--out", out])

    assert predict("/version").returncode == 0
    for result in (predict("/version", padding=10**6), predict("data/0", claimed=2**30)):
        assert result.returncode == 2 and "data.pt: it is cut short or damaged" in result.stderr


def test_torch_save_in_any_layout(runner, echo, out, tmp_path):
    cube = torch.randn(4, 5, 6, 3)
    views = [
        cube.permute(2, 3, 0, 1)[1:, :, 2:, ::4],
        cube[1:, :3, :2, 1:],
        cube[:1, :1, 0, :2].expand(2, 3, 2, 2),
    ]
    (folder := tmp_path / "shards").mkdir()
    for index, view in enumerate(views):
        save_data(folder / f"{index}.pt", view)
    report(runner, "predict", echo, "--data", folder, "--out", out)
    assert_identical(load_file(out)["output.0"], torch.cat(views))

    (data := tmp_path / "zipped again.pt").write_bytes(with_pickle(None))
    report(runner, "predict", echo, "--data", data, "--out", out)
    assert_identical(load_file(out)["output.0"], VALUES)


Pair = collections.namedtuple("Pair", "inputs labels")


class Table(dict):
    pass


def extras():
    circle = ([],)
    circle[0].append(circle)
    family = {}
    family.update({index: [family] for index in range(100)})
    return {
        "sets": [{1, 2}, frozenset("ab")],
        "set": {"a"},
        "array": np.arange(6.0),
        "module": nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)),
        7: torch.ones(3),
        (1, 2): "a tuple for a key",
        "version": torch.tensor(3),
        "numbers": [-(2**40), 2**3000, 1.5, 1j, True, np.float32(2)],
        "bytes": [b"\0\n", bytearray(b"a")],
        "date": datetime.date(2020, 1, 1),
        "cycles": [circle, family],
    }


def test_every_pickle_protocol_with_anything_beside_the_columns(runner, echo, out, tmp_path):
    name = "é 😀\\u\n"
    (folder := tmp_path / "shards").mkdir()
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        rows = VALUES + protocol
        for kind, contents in enumerate([extras() | {name: rows}, Table({name: nn.Parameter(rows)})]):
            save_data(folder / f"{protocol}-{kind}.pt", contents, pickle_protocol=protocol)
    wanted = torch.cat([VALUES + protocol for protocol in range(pickle.HIGHEST_PROTOCOL + 1) for _ in "ab"])
    report(runner, "predict", echo, "--data", folder, "--columns", name, "--out", out)
    assert_identical(load_file(out)["output.0"], wanted)


class Holder(nn.Module):
    """Saved with no methods, it is what libtorch's torch::save writes for a vector of tensors."""

    def __init__(self, *tensors):
        super().__init__()
        for index, tensor in enumerate(tensors):
            self.register_parameter(str(index), nn.Parameter(tensor, requires_grad=False))


def test_what_libtorch_and_old_protocols_make_of_containers(runner, out, tmp_path):
    (folder := tmp_path / "shards").mkdir()
    first, second = VALUES, VALUES.to(torch.uint16)
    jit.save(jit.script(Holder(first, second)), str(folder / "0.pt"))
    for index, value in enumerate([[first, second], (first, second), {"0": first, "1": second}]):
        (folder / f"1-{index}.pt").write_bytes(torch._C._pickle_save(value))
    for protocol in (0, 1):
        save_data(folder / f"2-{protocol}.pt", Pair(first, second), pickle_protocol=protocol)
    report(runner, "predict", save_echo(tmp_path / "job.pt", 2), "--data", folder, "--out", out)
    assert_identical(
        load_file(out), {"output.0": VALUES.repeat(6, 1), "output.1": VALUES.repeat(6, 1).long()}
    )
