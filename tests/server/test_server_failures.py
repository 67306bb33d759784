"""Trainers and servers come, go and die, and no acknowledged step is lost."""

import os
import random
import resource
import signal
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
from process_pool import FORKING
from reference import LONG
from serving import counter, succeeds, wait_until
from torch import nn
from torch.distributed import rpc
from torch.testing import assert_close

import scriptoptim as so
from scriptoptim.distributed import connect
from scriptoptim.scripted import jit

TRAINERS = 8
SHAPES = [(TRAINERS, 5000), (TRAINERS, 3), (TRAINERS, 4000)]


def push_own_row(address, row, acknowledged, stop):
    torch.set_num_threads(1)
    grads = [torch.zeros(shape).index_fill_(0, torch.tensor(row), -1) for shape in SHAPES]
    with connect(address) as cluster:
        while not stop.value:
            assert cluster.push(grads)
            acknowledged[row] += 1
            whole = torch.cat(cluster.pull(), dim=1)
            assert (whole == whole[:, :1]).all(), "a pull saw half a step"
            assert whole[row, 0] == acknowledged[row]


@pytest.mark.parametrize("kernel", ["portable", "native"])
def test_eight_trainers_lose_no_acknowledged_step(processes, kernel):
    server = processes.serve(processes.save(counter(*SHAPES)), kernel=kernel)
    # With no locks, which the killed trainer might take with it.
    acknowledged, stop = FORKING.RawArray("q", TRAINERS), FORKING.RawValue("b")

    def start(row):
        return processes.trainer(push_own_row, server.address, row, acknowledged, stop)

    victim, *others = [start(row) for row in range(TRAINERS - 1)]
    wait_until(lambda: min(acknowledged[:-1]) >= 20)
    victim.kill()
    others.append(start(TRAINERS - 1))
    wait_until(lambda: min(acknowledged[1:]) >= 40)
    stop.value = 1
    assert all(map(succeeds, others))

    with connect(server.address) as cluster:
        wait_until(lambda: cluster[0].describe()["server"]["trainers"] == 1)
        applied = cluster.pull()[0][:, 0].tolist()
        assert applied[1:] == acknowledged[1:]
        assert applied[0] - acknowledged[0] in (0, 1)
        assert cluster[0].describe()["steps"] == sum(applied)


def hold_a_context(address, ready):
    with connect(address) as cluster, dist_autograd.context() as context:
        loss = cluster[0].forward(torch.ones(2, requires_grad=True)).sum()
        dist_autograd.backward(context, [loss], retain_graph=True)
        ready.value = 1
        time.sleep(600)


def serve_a_model(processes):
    model = nn.Linear(2, 2)
    return processes.serve(processes.save(so.SGD(model.parameters(), kernel="portable"), model=model))


def test_a_dead_trainer_leaves_nothing_behind(processes):
    server, ready = serve_a_model(processes), FORKING.RawValue("b")
    with connect(server.address) as cluster:
        files = len(os.listdir(server.proc / "fd"))
        trainer = processes.trainer(hold_a_context, server.address, ready)
        wait_until(lambda: ready.value)
        assert cluster[0].describe()["server"] == {"trainers": 2, "contexts": 1}
        trainer.kill()
        wait_until(lambda: cluster[0].describe()["server"] == {"trainers": 1, "contexts": 0})
        wait_until(lambda: len(os.listdir(server.proc / "fd")) <= files)


def test_a_killed_server_always_restarts_from_a_whole_checkpoint(processes, tmp_path):
    # With a momentum of 1 and gradients of 1, step n leaves the state at n and the parameters at -n(n + 1)/2.
    params = [torch.zeros(shape) for shape in [(300_000,), (3,), (200_000,)]]
    artifact = processes.save(so.SGD(params, lr=1.0, momentum=1.0, kernel="portable"))
    flags = ["--checkpoint", tmp_path / "checkpoint.pt", "--checkpoint-every", 1]
    grads, delays = [torch.ones_like(param) for param in params], random.Random(0)
    address, acknowledged = "127.0.0.1:0", 0

    for life in range(21 if LONG else 7):
        server = processes.serve(artifact, *flags, listen=address)
        address, steps = server.address, server.first_line["steps"]
        assert steps - acknowledged in (0, 1)
        assert server.first_line["resumed"] == ("resuming from" in server.log.read_text()) == (life > 0)
        with connect(address) as cluster:
            cluster.push(grads)
            acknowledged = steps + 1
            assert all((param == -acknowledged * (acknowledged + 1) / 2).all() for param in cluster.pull())
            threading.Timer(delays.uniform(0, 0.1), server.process.kill).start()
            with pytest.raises(ConnectionError, match=f"lost the server at {address}.*may or may not have"):
                while True:
                    cluster.push(grads)
                    acknowledged += 1
        server.process.wait()


def saved(checkpoint):
    return jit.load(checkpoint).params()[0][0].item()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=lambda stop: stop.name)
def test_checkpoints_every_n_steps_on_request_and_at_the_end(processes, tmp_path, stop):
    checkpoint = tmp_path / "checkpoint.pt"
    flags = ["--checkpoint", checkpoint, "--checkpoint-every", 3]
    server = processes.serve(processes.save(counter(2)), *flags, kernel="native")
    with connect(server.address) as cluster:
        for _ in range(4):
            cluster.push([-torch.ones(2)])
        wait_until(checkpoint.exists)
        assert saved(checkpoint) == 3
        cluster.checkpoint()
        assert saved(checkpoint) == 4
        cluster.push([-torch.ones(2)])
        server.process.send_signal(stop)
        assert server.process.wait(60) == 0
    assert saved(checkpoint) == 5
    module = jit.load(checkpoint)
    module.step([-torch.ones(2)])
    assert module.params()[0].tolist() == [6, 6]


def test_a_full_disk_is_reported_and_the_last_checkpoint_stays(processes, tmp_path):
    checkpoint, grads = tmp_path / "checkpoint.pt", [-torch.ones(50_000)]
    server = processes.serve(
        processes.save(counter(50_000)), "--checkpoint", checkpoint, "--checkpoint-every", 1
    )

    def limit_files(size):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with connect(server.address) as cluster:
        cluster.push(grads)
        limit_files(100_000)
        assert cluster.push(grads)
        cause = f"cannot write {checkpoint}: File too large"
        assert f"no checkpoint at step 2: {cause}" in server.log.read_text()
        assert cluster[0].describe()["server"]["checkpoint_error"] == cause
        with pytest.raises(RuntimeError, match=f"{server.address}: {cause}"):
            cluster.checkpoint()
        assert saved(checkpoint) == 1

        limit_files(resource.RLIM_INFINITY)
        cluster.push(grads)
        assert "checkpoint_error" not in cluster[0].describe()["server"]
        limit_files(100_000)
        cluster.push(grads)
    server.process.terminate()
    assert server.process.wait(60) == 1
    assert saved(checkpoint) == 3


def test_a_checkpoint_is_never_taken_for_another(processes, tmp_path):
    artifact, other = processes.save(counter(2)), processes.save(counter(3))
    before = other.read_bytes()
    flags = ["--listen", "127.0.0.1:0", "--checkpoint", other]
    assert "is not a checkpoint of" in processes.refusal(artifact, *flags)
    assert other.read_bytes() == before

    processes.serve(other, "--checkpoint", other)
    assert "another server is writing" in processes.refusal(other, *flags)

    cut = tmp_path / "cut.pt"
    cut.write_bytes(before[:1000])
    assert str(cut) in processes.refusal(other, *flags[:-1], cut)
    assert cut.read_bytes() == before[:1000]


def test_a_push_that_times_out_is_not_repeated(processes):
    server = processes.serve(processes.save(counter(1)))
    with connect(server.address, timeout=2) as cluster:
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(ConnectionError, match=f"{server.address} did not answer in 2 s; the step may"):
            cluster.push([-torch.ones(1)])
        server.process.send_signal(signal.SIGCONT)
        with connect(server.address) as patient:
            wait_until(lambda: patient[0].describe()["steps"] > 0)
        assert cluster.pull()[0].item() == 1


def test_a_signal_handler_may_call_and_ctrl_c_leaves_the_cluster_usable(processes):
    server, seen = processes.serve(processes.save(counter(1))), []

    def interrupt(*_):
        server.process.send_signal(signal.SIGCONT)
        seen.extend(cluster.pull())
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with connect(server.address) as cluster:
            server.process.send_signal(signal.SIGSTOP)
            threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
            with pytest.raises(KeyboardInterrupt):
                cluster.push([-torch.ones(1)])
            cluster.push([-torch.ones(1)])
            assert (seen[0].item(), cluster.pull()[0].item()) == (1, 2)
    finally:
        signal.signal(signal.SIGUSR1, before)


def fork_while_connected(address):
    with connect(address) as cluster:
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(RuntimeError, match="belongs to the parent process"):
                    cluster.pull()
                cluster.close()
                connect(address).push([-torch.ones(1)])
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert cluster.pull()[0].item() == 1


def test_a_forked_child_connects_for_itself(processes):
    assert succeeds(
        processes.trainer(fork_while_connected, processes.serve(processes.save(counter(1))).address)
    )


def test_a_server_that_dies_before_backward_is_named(processes):
    server = serve_a_model(processes)
    with (
        pytest.raises(ConnectionError, match=f"lost the server at {server.address}"),
        connect(server.address) as cluster,
        dist_autograd.context() as context,
    ):
        loss = cluster[0].forward(torch.ones(2)).sum()
        server.kill()
        dist_autograd.backward(context, [loss])


def test_connect_waits_for_a_server_that_is_starting(processes):
    artifact = processes.save(counter(1))
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=f"cannot join the server at {address}: Connection refused"):
            connect(address, timeout=0.2)
        starter = threading.Thread(target=processes.serve, args=[artifact], kwargs={"listen": address})
        starter.start()
        with connect(address) as cluster:
            assert_close(cluster.pull(), [torch.zeros(1)])
        starter.join()


def share_the_process(address, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")

    def train():
        with connect(address) as cluster, dist_autograd.context() as context:
            total = cluster[0].forward(torch.ones(2, requires_grad=True)).sum()
            dist_autograd.backward(context, [total])
            assert cluster.step(context)
            dist.all_reduce(torch.ones(1))

    dist.init_process_group("gloo", init_method=f"file://{folder}/group", rank=0, world_size=1)
    train()
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/rpc", _transports=["uv"])
    rpc.init_rpc("solo", rank=0, world_size=1, rpc_backend_options=options)
    train()
    assert rpc.rpc_sync("solo", torch.neg, (torch.ones(1),)).item() == -1
    rpc.shutdown()
    train()
    dist.destroy_process_group()


def test_beside_c10d_and_init_rpc(processes, tmp_path):
    assert succeeds(processes.trainer(share_the_process, serve_a_model(processes).address, tmp_path))
