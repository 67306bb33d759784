"""The server is closed by default, and refuses what it does not serve."""

import contextlib
import os
import re
import socket
from pathlib import Path

import pytest
import torch
from serving import Processes, counter, wait_until
from torch import Tensor
from torch.distributed import rpc

from scriptoptim.distributed import _calls, connect
from scriptoptim.distributed._client.connection import Connection, split_address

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
    return found


@contextlib.contextmanager
def knock(server, text):
    with (
        socket.create_connection(split_address(server.address), 60) as control,
        control.makefile() as answers,
    ):
        control.sendall(text.encode())
        yield answers.readline().strip()


GREETING = f"scriptoptim 1 {TOKEN.encode().hex()}\n"


def test_no_python_in_the_process(server, cluster):
    libraries = set(re.findall(r"/([^/\s]+\.so[^/\s]*)", (server.proc / "maps").read_text()))
    assert "libtorch_cpu.so" in libraries
    assert [name for name in libraries if "python" in name.lower()] == []


def test_every_socket_is_on_loopback(server, cluster):
    control = f"0100007F:{split_address(server.address)[1]:04X}"
    wait_until(lambda: listening(server.proc) == {control})
    with knock(server, GREETING) as answer:
        assert listening(server.proc) == {control, f"0100007F:{int(answer.split()[1]):04X}"}
    assert {address.split(":")[0] for address in listening(Path("/proc/self"))} == {"0100007F"}


def test_every_socket_follows_listen(processes):
    server = processes.serve(processes.save(counter(1)), listen="127.0.0.2:0")
    with connect(server.address) as cluster, knock(server, GREETING):
        assert cluster.push([torch.ones(1)])
        assert {address.split(":")[0] for address in listening(server.proc)} == {"0200007F"}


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


def test_no_method_runs_without_the_ticket(server, cluster, monkeypatch):
    greet, call = Connection._greet, Connection.call
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "_greet", lambda self, token: (greet(self, token)[0], "guess"))
        with pytest.raises(RuntimeError, match="ticket"):
            connect(server.address, token=TOKEN)
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "call", lambda self, *_: call(self, _calls.push, [torch.ones(4)], [1], [1]))
        with pytest.raises(RuntimeError, match="join"):
            connect(server.address, token=TOKEN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("GET / HTTP/1.1\r\n\r\n", "this port serves scriptoptim"),
        ("x" * 4097, "this port serves scriptoptim"),
        (GREETING.replace(" 1 ", " 2 "), "the trainer speaks protocol 2, but the server speaks 1"),
    ],
    ids=["http", "endless", "version"],
)
def test_strangers_are_turned_away(server, cluster, text, message):
    with knock(server, text) as answer:
        assert answer.startswith(f"error {message}")


def test_a_trainer_that_dies_as_it_joins(server, cluster):
    with knock(server, GREETING) as answer:
        socket.create_connection(("127.0.0.1", int(answer.split()[1]))).close()
    with connect(server.address, token=TOKEN) as later:
        assert len(later.pull()) == 2


def test_the_limit_on_trainers(server, cluster):
    wait_until(lambda: cluster[0].describe()["server"]["trainers"] == 1 and len(listening(server.proc)) == 1)
    with contextlib.ExitStack() as stack:
        assert all(stack.enter_context(knock(server, GREETING)).startswith("ok") for _ in range(255))
        with pytest.raises(ConnectionError, match="256 trainers, which is the limit"):
            connect(server.address, token=TOKEN)
    wait_until(lambda: len(listening(server.proc)) == 1)
    connect(server.address, token=TOKEN).close()


def test_the_limit_on_a_request(server, cluster):
    # Its pages are never touched, by either side.
    huge = torch.empty(2**30 + 2**20, dtype=torch.uint8)
    with (
        connect(server.address, token=TOKEN) as greedy,
        pytest.raises(ConnectionError, match="over the limit"),
    ):
        greedy.push([huge, None])


def bind(params: list[Tensor]) -> None:
    pass


def test_only_the_listed_methods(cluster):
    (connection,) = cluster._connections
    for function in (torch.neg, abs):
        with pytest.raises(RuntimeError, match="its own methods only"):
            rpc.rpc_sync(connection._worker, function, (torch.ones(1),))
    with pytest.raises(RuntimeError, match="'bind' is not a method that it serves"):
        connection.call(bind, [torch.ones(2, 3), torch.ones(4)])
    with pytest.raises(RuntimeError, match="started without --checkpoint"):
        cluster.checkpoint()
    with pytest.raises(RuntimeError, match="no step has been prepared"):
        connection.call(_calls.commit, 0.0)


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
        cluster._connections[0].call(_calls.push, [torch.ones(size)], counts, indices)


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
