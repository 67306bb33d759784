"""What the server writes and resumes from, and what that costs it."""

import contextlib
import fcntl
import re
import signal

import pytest
import torch
from serving import counter, wait_until
from torch import nn

import scriptoptim as so
from scriptoptim.distributed import connect
from scriptoptim.scripted import jit


@pytest.fixture
def checkpoint(tmp_path):
    return tmp_path / "checkpoint.pt"


def first_value(checkpoint):
    return jit.load(checkpoint).params()[0].flatten()[0].item()


@pytest.mark.parametrize(
    ("value", "cause"), [(torch.nan, "parameter 0 (w)"), (1e30, "the state 'exp_avg_sq' of parameter 0 (w)")]
)
def test_the_last_good_checkpoint_stays_whatever_is_pushed(processes, checkpoint, value, cause):
    params = [("w", torch.zeros(2)), ("mask", torch.tensor([0, -torch.inf]))]
    artifact = processes.save(so.Adam(params, lr=1.0, kernel="portable"))
    server = processes.serve(artifact, "--checkpoint", checkpoint, "--checkpoint-every", 1)
    cause = f"{cause} is NaN or infinite, so {checkpoint} stays as it was"
    with connect(server.address) as cluster:
        cluster.push([-torch.ones(2), None])
        cluster.push([torch.full([2], value), None])
        assert cluster[0].describe()["server"]["checkpoint_error"] == cause
        with pytest.raises(RuntimeError, match=re.escape(cause)):
            cluster.checkpoint()
    server.process.terminate()
    assert server.process.wait(60) == 1
    assert server.log.read_text().splitlines()[-1].endswith(f"no checkpoint at step 2: {cause}")
    assert first_value(checkpoint) == pytest.approx(1)


def test_nor_is_a_buffer_saved_that_a_forward_pass_has_spoilt(processes, checkpoint):
    model = nn.BatchNorm1d(2)
    artifact = processes.save(so.SGD(model.parameters(), kernel="portable"), model=model)
    with connect(processes.serve(artifact, "--checkpoint", checkpoint).address) as cluster:
        cluster[0].forward(torch.full([3, 2], torch.nan))
        with pytest.raises(RuntimeError, match="the buffer running_mean is NaN"):
            cluster.checkpoint()
    assert not checkpoint.exists()


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_buffer_is_saved(processes, checkpoint, layout):
    model = nn.Linear(3, 3)
    model.register_buffer("edges", torch.eye(3).to_sparse(layout=layout))
    artifact = processes.save(so.SGD(model.parameters(), kernel="portable"), model=model, loss=nn.MSELoss())
    with connect(processes.serve(artifact, "--checkpoint", checkpoint).address) as cluster:
        cluster.push([torch.ones(3, 3), None])
        cluster.checkpoint()
    torch.testing.assert_close(jit.load(checkpoint).model.edges, model.edges, rtol=0, atol=0)


@contextlib.contextmanager
def stalled_disk(checkpoint):
    """Writers of a file take turns, so the server's waits for this one."""
    with open(checkpoint.with_name(f".{checkpoint.name}.partial"), "w") as partial:
        fcntl.flock(partial, fcntl.LOCK_EX)
        yield


@pytest.mark.parametrize("size", [2, 2_000_000])
def test_steps_go_on_while_a_checkpoint_is_written(processes, checkpoint, size):
    server = processes.serve(
        processes.save(counter(size)), "--checkpoint", checkpoint, "--checkpoint-every", 2
    )
    with connect(server.address) as cluster:
        with stalled_disk(checkpoint):
            for _ in range(6):
                cluster.push([-torch.ones(size)])
            assert cluster.pull()[0][-1] == 6 and not checkpoint.exists()
        wait_until(lambda: checkpoint.exists() and first_value(checkpoint) == 6)


def test_with_a_checkpoint_for_every_step_none_is_acknowledged_before_it(processes, checkpoint):
    server = processes.serve(processes.save(counter(2)), "--checkpoint", checkpoint, "--checkpoint-every", 1)
    with connect(server.address) as reader, connect(server.address, timeout=1) as writer:
        with stalled_disk(checkpoint):
            with pytest.raises(ConnectionError, match="did not answer"):
                writer.push([-torch.ones(2)])
            assert reader.pull()[0][0] == 1
        reader.push([-torch.ones(2)])
        assert first_value(checkpoint) == 2


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.lstm, self.head = nn.Embedding(5, 3), nn.LSTM(3, 3), nn.Linear(3, 5)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        return self.head(self.lstm(self.tokens(ids))[0])


def test_a_checkpoint_trains_on_as_the_job_does(processes, checkpoint):
    model, batch = Tied(), [torch.arange(4), torch.arange(1, 5)]
    opt = so.Adam(model.parameters(), lr=0.1, schedule=so.schedules.StepLR(1, 0.5), kernel="portable")
    artifact = processes.save(opt, model=model, loss=nn.CrossEntropyLoss())
    twin = jit.load(artifact)
    with connect(processes.serve(artifact, "--checkpoint", checkpoint).address) as cluster:
        for _ in range(2):
            cluster.push(grads := twin.gradients(batch)[1])
            twin.step(grads)
            cluster.checkpoint()
    resumed = jit.load(checkpoint)
    for job in (resumed, twin) * 2:
        job.train_step(batch)
    torch.testing.assert_close((resumed(batch[0]), resumed.get_state()), (twin(batch[0]), twin.get_state()))


def adam(names="ab", **options):
    return so.Adam([(name, torch.zeros(2)) for name in names], kernel="portable", **options)


OTHERS = {
    "its rule is SGD, not Adam": lambda: counter(2, 2),
    "their parameters differ in name": lambda: adam("ba"),
    "their parameters are in different groups": lambda: so.Adam(
        [{"params": [torch.zeros(2)]} for _ in "ab"], kernel="portable"
    ),
    "its schedule is StepLR, not None": lambda: adam(schedule=so.schedules.StepLR(3)),
    "its skip_nonfinite is True, not False": lambda: adam(skip_nonfinite=True),
}


@pytest.mark.parametrize("cause", OTHERS)
def test_another_optimizer_s_checkpoint_is_refused(processes, cause):
    artifact, other = processes.save(adam()), processes.save(OTHERS[cause]())
    refusal = processes.refusal(artifact, "--listen", "127.0.0.1:0", "--checkpoint", other)
    assert f"{other} is not a checkpoint of {artifact}: {cause}" in refusal


@pytest.mark.parametrize("size", [100_000, 10_000_000])
def test_a_buffer_that_is_refilled_after_a_time_out_is_not_stepped_with(processes, size):
    server, buffer = processes.serve(processes.save(counter(size))), torch.ones(size)
    with connect(server.address) as cluster:  # The first steps compile, and can take over a second.
        for _ in range(3):
            cluster.push([buffer])
    with connect(server.address, timeout=1) as cluster:
        cluster.push([buffer])
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(ConnectionError, match="did not answer"):
            cluster.push([buffer])
        buffer.fill_(1000)
        server.process.send_signal(signal.SIGCONT)
        assert cluster.pull()[0].unique().tolist() in ([-4], [-5])


def resident_bytes(server):
    return int(re.search(r"VmRSS:\s+(\d+) kB", (server.proc / "status").read_text())[1]) * 1024


@pytest.mark.parametrize("shapes", [[10_000_000], [125_000] * 80], ids=["one tensor", "many"])
def test_memory_stays_flat(processes, shapes):
    server, sizes = processes.serve(processes.save(counter(*shapes))), []
    with connect(server.address) as cluster:
        cluster.push([None] * len(shapes))
        for _ in range(60):
            sizes.append(resident_bytes(server))
            cluster.push(cluster.pull())
    # The first steps also take some 50 MB to compile, whatever the model.
    assert max(sizes) - sizes[0] < 6 * 40_000_000
    assert max(sizes) - sizes[20] < 16_000_000
