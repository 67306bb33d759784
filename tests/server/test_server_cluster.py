"""Several servers are one optimizer, or `connect` refuses them."""

import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from serving import Processes, counter, wait_until

import scriptoptim as so
from scriptoptim.distributed import connect
from scriptoptim.distributed._client.connection import attempt
from scriptoptim.distributed._client.message import Request

GRADS = [-torch.ones(1), -2 * torch.ones(1)]


def values(cluster):
    return [param.item() for param in cluster.pull()]


def push(addresses, steps=1, **options):
    with connect(addresses, **options) as cluster:
        for _ in range(steps):
            assert cluster.push(GRADS[: len(cluster)])
        return values(cluster)


def sgd(**options):
    return so.SGD([torch.zeros(1)], lr=1.0, kernel="portable", **options)


@pytest.fixture(scope="module")
def artifact(runner, tmp_path_factory):
    return Processes(runner, tmp_path_factory.mktemp("cluster")).save(counter(1))


@pytest.fixture
def pair(processes, artifact):
    return [processes.serve(artifact).address for _ in range(2)]


def test_clipping_and_skipping_are_the_same_on_all(processes):
    options = [{}, {"skip_nonfinite": True}, {"max_grad_norm": 2}, {"max_grad_norm": 1}, {"max_grad_norm": 1}]
    plain, skips, two, one, other = (processes.serve(processes.save(sgd(**own))).address for own in options)
    for addresses, message in [
        ([plain, skips], f"{plain} has skip_nonfinite=False, but the one at {skips} has skip_nonfinite=True"),
        ([one, plain], f"{one} has max_grad_norm=1.0, but the one at {plain} has max_grad_norm=None"),
        ([one, other, two], f"{one} has max_grad_norm=1.0, but the one at {two} has max_grad_norm=2.0"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            connect(addresses, regroup=True)

    with connect([one, other]) as cluster:
        cluster.push([torch.tensor([3.0]), torch.tensor([4.0])])
        assert values(cluster) == pytest.approx([-0.6, -0.8])
    with pytest.raises(ValueError, match="one of 2 servers that clip or skip by the norm over all"):
        push(one)
    assert push(one, regroup=True) == pytest.approx([0.4], abs=1e-5)


def test_a_restart_from_an_older_checkpoint(processes, artifact, tmp_path):
    files = [tmp_path / f"checkpoint{index}.pt" for index in range(2)]

    def restart(servers):
        for server in servers:
            server.process.terminate()
            assert server.process.wait(60) == 0
        if servers:
            shutil.copy(tmp_path / "older.pt", files[1])
        servers[:] = [processes.serve(artifact, "--checkpoint", file) for file in files]
        return [server.address for server in servers]

    addresses = restart(servers := [])
    push(addresses, 10)
    with connect(addresses) as cluster:
        cluster.checkpoint()
    shutil.copy(files[1], tmp_path / "older.pt")
    push(addresses, 8)
    first, second = addresses = restart(servers)

    behind = f"{first} is at step 18, but the one at {second} is at step 10, and has missed 8; .*regroup=True"
    with pytest.raises(ValueError, match=behind):
        connect(addresses)
    with pytest.raises(ValueError, match=f"{second} has stepped as server 1 of 2, but is given as server 0"):
        connect([second, first])
    assert push(addresses, regroup=True) == [19, 22]
    assert push(addresses) == [20, 24]
    with connect(addresses) as cluster:
        cluster.checkpoint()
    shutil.copy(files[1], tmp_path / "older.pt")
    assert push(restart(servers)) == [21, 26]


def test_the_first_step_fixes_the_order(pair):
    with connect(pair[::-1]) as swapped:
        with pytest.raises(ValueError, match="gradient 0 has shape"):
            swapped.push([torch.ones(1), torch.ones(2)])
        assert push(pair) == [1, 2]
        with pytest.raises(ValueError, match="has become server 1 of 2 in another cluster or order"):
            swapped.push(GRADS)
        assert swapped[0].describe()["server"]["cluster"] == {"place": 1, "size": 2}
    with pytest.raises(ValueError, match="has stepped as server 1 of 2, but is given as server 0 of 2"):
        connect(pair[::-1])
    assert push(pair[::-1], regroup=True) == [3, 3]


def test_servers_of_two_runs(processes, artifact, pair):
    other = [processes.serve(artifact).address for _ in range(2)]
    assert push(pair) == push(other)
    with pytest.raises(ValueError, match=f"{pair[0]} and {other[1]} have not stepped together"):
        connect([pair[0], other[1]])
    with pytest.raises(ValueError, match="as server 0 of 2, but is given as server 0 of 3"):
        connect([*pair, other[1]])
    push(pair[0])
    with pytest.raises(ValueError, match="has missed 1"):
        connect(pair)


def test_other_trainers_steps_in_flight_are_no_difference(pair):
    def train():
        steps = 0
        with connect(pair) as cluster:
            while not stop.is_set():
                steps += cluster.push(GRADS)
        return steps

    stop = threading.Event()
    with ThreadPoolExecutor(3) as pool:
        trainers = [pool.submit(train) for _ in range(3)]
        try:
            for _ in range(50):
                push(pair)
        finally:
            stop.set()
    steps = 50 + sum(trainer.result() for trainer in trainers)
    assert steps > 100 and push(pair, 0) == [steps, 2 * steps]


def test_nor_is_the_step_that_a_trainer_died_in(pair):
    with connect(pair) as dying:
        requests = [Request("prepare", ([GRADS[0]], [1], [0]), seat) for seat in dying._seats]
        assert attempt(dying._connections, requests) == [0, 0]
        dying._connections[0].call("commit", 0.0)
        assert push(pair, 0) == [1, 0]
    with connect(pair[1]) as second:
        wait_until(lambda: second[0].describe()["server"]["trainers"] == 1)
    assert push(pair) == [2, 2]
    push(pair[0])
    with pytest.raises(ValueError, match="has missed 2"):
        connect(pair)
