"""The server is closed by default, and refuses what it does not serve."""

import contextlib
import json
import os
import re
import socket
import subprocess
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed.autograd as dist_autograd
from serving import Processes, counter, succeeds, wait_until
from torch import nn

import scriptoptim as so
from scriptoptim.distributed import connect
from scriptoptim.distributed._client.connection import Connection
from scriptoptim.distributed._client.joining import split_address
from scriptoptim.distributed._client.message import Request

NOBODY = 65534
TOKEN = "correct horse\nbattery"


@pytest.fixture(scope="module")
def server(runner, tmp_path_factory):
    with Processes(runner, tmp_path_factory.mktemp("closed")) as processes:
        (processes.folder / "token").write_text(TOKEN + "\n")
        artifact = processes.save(counter((2, 3), (4,)))
        yield processes.serve(artifact, "--token-file", processes.folder / "token", kernel="native")


@pytest.fixture
def cluster(server):
    """Afterwards the server must still answer, and be unchanged."""
    with connect(server.address, token=TOKEN) as joined:
        yield joined
        assert joined[0].describe()["steps"] == 0
        assert not any(param.any() for param in joined.pull())


def listening(proc):
    """The addresses that a process listens on, in the kernel's notation."""
    owned = set()
    for file in (proc / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            owned.add(os.readlink(file))
    found = set()
    for table in ("tcp", "tcp6", "udp", "udp6"):
        if (proc / "net" / table).exists():
            rows = [line.split() for line in (proc / "net" / table).read_text().splitlines()[1:]]
            rows = [row for row in rows if row[3] == "0A" or table.startswith("udp")]
            found |= {row[1] for row in rows if f"socket:[{row[9]}]" in owned}
    rows = [line.split() for line in (proc / "net" / "unix").read_text().splitlines()[1:]]
    return found | {row[-1] for row in rows if row[3] == "00010000" and f"socket:[{row[6]}]" in owned}


@contextlib.contextmanager
def knock(server, text):
    with (
        socket.create_connection(split_address(server.address), 60) as control,
        control.makefile() as answers,
    ):
        control.sendall(text.encode())
        yield answers.readline().strip()


GREETING = f"scriptoptim 2 {TOKEN.encode().hex()}\n"


def test_no_python_in_the_process(server, cluster):
    libraries = set(re.findall(r"/([^/\s]+\.so[^/\s]*)", (server.proc / "maps").read_text()))
    assert "libtorch_cpu.so" in libraries
    assert [name for name in libraries if "python" in name.lower()] == []


def test_the_server_has_one_port(server, cluster):
    assert listening(server.proc) == {f"0100007F:{split_address(server.address)[1]:04X}"}


@pytest.fixture(scope="module")
def private(runner, tmp_path_factory):
    """Started with no --token-file, and with an environment that no trainer has."""
    folder, model = tmp_path_factory.mktemp("private"), nn.Linear(2, 1)
    with Processes(runner, folder) as processes, pytest.MonkeyPatch.context() as patch:
        artifact = processes.save(so.SGD(model.parameters(), kernel="portable"), model=model)
        for name in ("HOME", "TMPDIR", "XDG_RUNTIME_DIR", "XDG_CACHE_HOME"):
            patch.setenv(name, str(folder / "missing"))
        served = processes.serve(artifact, listen="127.0.0.2:0")
        patch.undo()
        yield served


def test_the_owner_needs_no_token_and_opens_no_port(private):
    before, x = listening(Path("/proc/self")), torch.ones(2, requires_grad=True)
    with connect(private.address) as cluster, dist_autograd.context() as context:
        assert cluster.push(cluster.pull())
        dist_autograd.backward(context, [cluster[0].forward(x).sum()])
        assert dist_autograd.get_gradients(context)[x].equal(cluster.pull()[0][0])
        assert listening(Path("/proc/self")) <= before
        port = split_address(private.address)[1]
        assert listening(private.proc) == {f"0200007F:{port:04X}", f"@scriptoptim/{private.address}"}


def test_a_server_with_no_token_file_has_a_token(private):
    with knock(private, "scriptoptim 2 \n") as answer:
        assert answer.startswith("error it needs a token: it has no --token-file")
    with pytest.raises(ConnectionError, match="the token is wrong"):
        connect(private.address, token=TOKEN)


def be_another_user(address):
    "".encode("idna")  # The codec is imported on first use, from a folder that this user may not read.
    os.setuid(NOBODY)
    with pytest.raises(ConnectionError, match="admits only its own user"):
        connect(address)
    with socket.socket(socket.AF_UNIX) as desk:
        desk.settimeout(60)
        desk.connect(f"\0scriptoptim/{address}")
        assert desk.recv(100) == b""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_neither_in_nor_the_token(private, processes):
    assert succeeds(processes.trainer(be_another_user, private.address))


def test_a_trainer_does_not_join_another_user_s_server(private, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ConnectionError, match="admits only its own user"):
        connect(private.address)


def test_nor_one_that_admits_anybody():
    def admit():
        with listener.accept()[0] as trainer, trainer.makefile("rb") as said:
            said.readline()
            trainer.sendall(b"ok\n")
            heard.append(said.read())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        heard, mock = [], threading.Thread(target=admit, daemon=True)
        mock.start()
        with pytest.raises(ConnectionError, match="does not answer as scriptoptim-run does"):
            connect(f"127.0.0.1:{listener.getsockname()[1]}")
        mock.join(60)
    assert heard == [b""]


def status(runner, *args):
    return subprocess.run([runner, "status", *args], capture_output=True, text=True, timeout=60)


def test_status_is_the_description_and_no_trainer(runner, private):
    with connect(private.address) as cluster:
        wait_until(lambda: cluster[0].describe()["server"] == {"trainers": 1, "contexts": 0})
        joins = private.log.read_text().count("joined")
        assert json.loads(status(runner, private.address).stdout) == cluster[0].describe()
    assert private.log.read_text().count("joined") == joins


def test_status_needs_the_token_and_a_server(runner, server):
    answer = status(runner, server.address, "--token-file", server.log.with_name("token"))
    assert json.loads(answer.stdout)["rule"] == "SGD"
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for address, code, cause in [
            (server.address, 1, f"cannot ask the server at {server.address}: it needs a token"),
            (f"127.0.0.1:{unused.getsockname()[1]}", 1, "Connection refused"),
            ("127.0.0.1", 2, "must be HOST:PORT"),
        ]:
            answer = status(runner, address)
            assert (answer.returncode, answer.stdout) == (code, "") and cause in answer.stderr


def test_joins_and_leaves_are_logged(private):
    wait_until(lambda: private.log.read_text().count("joined") == private.log.read_text().count("left"))
    before = private.log.read_text()
    connect(private.address).close()
    wait_until(lambda: "left" in private.log.read_text().removeprefix(before))
    joined, left = private.log.read_text().removeprefix(before).splitlines()
    assert re.fullmatch(r"scriptoptim-run: the trainer at 127\.0\.0\.\d:\d+ joined; trainers: 1", joined)
    assert left == joined.replace("joined; trainers: 1", "left; trainers: 0")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--listen", "0.0.0.0:0"], "not a loopback address, so it needs --token-file"),
        (["--listen", "[::]:0"], "not a loopback address, so it needs --token-file"),
        (["--listen", "192.0.2.1:0"], "not a loopback address, so it needs --token-file"),
        (["--listen", "127.0.0.1"], "must be HOST:PORT"),
        (["--listen", "127.0.0.1:65536"], "must be HOST:PORT"),
        (["--token-file", os.devnull], "is empty"),
        (["--token-file", "/missing/token"], "No such file"),
        (["--checkpoint-every", "5"], "needs --checkpoint"),
        (["--checkpoint", "/missing/checkpoint.pt"], "cannot write /missing/checkpoint.pt"),
        (["--consistency", "eventual"], "hogwild"),
    ],
)
def test_bad_flags(processes, tmp_path, flags, message):
    # With no artifact to load, the server could not get as far as binding even if a check failed.
    assert message in processes.refusal(tmp_path / "absent.pt", *flags)


def test_a_port_in_use(processes, server):
    said = processes.refusal(processes.save(counter(1)), "--listen", server.address)
    assert f"cannot listen on {server.address}: Address already in use" in said


@pytest.mark.parametrize(
    ("token", "message"), [(None, "needs a token"), (TOKEN[:-1], "is wrong"), (TOKEN * 2, "is wrong")]
)
def test_no_entry_without_the_token(server, cluster, token, message):
    with pytest.raises(ConnectionError, match=f"{server.address}: .*{message}"):
        connect(server.address, token=token)


def test_no_method_runs_before_the_join(server, cluster, monkeypatch):
    push = Request("step", ([torch.ones(4)], [1], [1]))
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "call", lambda self, *_: self.ask(push))
        with pytest.raises(ConnectionError, match="has not joined"):
            connect(server.address, token=TOKEN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("GET / HTTP/1.1\r\n\r\n", "this port serves scriptoptim"),
        ("x" * 4097, "this port serves scriptoptim"),
        (GREETING.replace(" 2 ", " 1 "), "the trainer speaks protocol 1, but the server speaks 2"),
    ],
    ids=["http", "endless", "version"],
)
def test_strangers_are_turned_away(server, cluster, text, message):
    with knock(server, text) as answer:
        assert answer.startswith(f"error {message}")


def test_a_trainer_that_dies_as_it_joins(server, cluster):
    with knock(server, GREETING) as answer:
        assert answer == "ok"
    with connect(server.address, token=TOKEN) as later:
        assert len(later.pull()) == 2


def test_the_limit_on_trainers(server, cluster):
    wait_until(lambda: cluster[0].describe()["server"]["trainers"] == 1)
    with contextlib.ExitStack() as stack:
        for _ in range(255):
            stack.enter_context(connect(server.address, token=TOKEN))
        with pytest.raises(ConnectionError, match="256 trainers, which is the limit"):
            connect(server.address, token=TOKEN)
    wait_until(lambda: cluster[0].describe()["server"]["trainers"] == 1)
    connect(server.address, token=TOKEN).close()


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (b"float32", b"float33", "has the dtype float33"),
        (b"I\1" + bytes(7) + b"\1", b"I\1" + bytes(7) + b"\2", "out of bounds"),
        (b"I\1" + bytes(7) + b"\4", b"I\7" + bytes(7) + b"\4", "cut short"),
        (b"xs", b"?s", "unknown kind"),
    ],
    ids=["dtype", "stride", "count", "kind"],
)
def test_a_damaged_request_ends_only_its_connection(server, cluster, good, bad, message):
    push = Request("step", ([torch.ones(4)], [1], [1]))
    push._head = push._head.replace(good, bad)
    with connect(server.address, token=TOKEN) as other, pytest.raises(ConnectionError, match=message):
        other._connections[0].ask(push)


def test_the_limit_on_a_request(server, cluster):
    # Its pages are never touched, by either side.
    huge = torch.empty(2**30 + 2**20, dtype=torch.uint8)
    with (
        connect(server.address, token=TOKEN) as greedy,
        pytest.raises(ConnectionError, match="over the limit"),
    ):
        greedy.push([huge, None])


def test_only_the_listed_methods(cluster):
    (connection,) = cluster._connections
    with pytest.raises(RuntimeError, match="'bind' is not a method that it serves"):
        connection.call("bind", [torch.ones(2, 3), torch.ones(4)])
    with pytest.raises(RuntimeError, match="started without --checkpoint"):
        cluster.checkpoint()
    with pytest.raises(RuntimeError, match="no step has been prepared"):
        connection.call("commit", 0.0)


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        ([], ValueError, "got 1 gradients, but the servers hold 2"),
        ([torch.ones(2, 2)], ValueError, r"gradient 1 has shape \[2, 2\]"),
        ([torch.ones(4, dtype=torch.float64)], ValueError, "gradient 1 has dtype"),
        ([torch.ones(4, device="meta")], ValueError, "gradient 1 is on the meta device"),
        ([1.0], TypeError, "gradient 1 is float"),
        ([torch.sparse_coo_tensor([[9]], [1.0], (4,), check_invariants=False)], ValueError, "index 9"),
    ],
)
def test_a_bad_gradient(cluster, last, error, message):
    with pytest.raises(error, match=message):
        cluster.push([torch.ones(2, 3), *last])


@pytest.mark.parametrize(
    ("size", "counts", "indices"),
    [
        (10, [], []),
        (10, [2], [0, 2]),
        (8, [2], [1, 1]),
        (10, [3], [0, 1]),
        (4, [1], [1, 0]),
        (9, [2], [0, 1]),
    ],
)
def test_a_malformed_pack(cluster, size, counts, indices):
    with pytest.raises(ValueError, match="the push is malformed"):
        cluster._connections[0].call("step", ([torch.ones(size)], counts, indices))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"addresses": []}, ValueError, "at least one address"),
        ({"addresses": "127.0.0.1"}, ValueError, "not HOST:PORT"),
        ({"addresses": ("127.0.0.1", 1)}, ValueError, "not HOST:PORT"),
        ({"token": Path("token")}, TypeError, "the text of the token file"),
        ({"timeout": 0}, ValueError, "positive number"),
    ],
)
def test_bad_arguments_of_connect(server, arguments, error, message):
    with pytest.raises(error, match=message):
        connect(**{"addresses": server.address, **arguments})
