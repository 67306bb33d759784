"""Training through servers gives what one process with torch.optim gives."""

import copy
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
import torch.distributed.autograd as dist_autograd
from serving import Processes, counter, wait_until
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.testing import assert_close

import scriptoptim as so
from scriptoptim.distributed import connect

KERNELS = ["portable", "native"]


@pytest.mark.parametrize("kernel", KERNELS)
def test_model_split_over_two_servers_learns_the_digits(processes, kernel):
    digits = load_digits()
    inputs, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    # The second part starts by changing its input in place.
    model = nn.Sequential(nn.Linear(64, 32), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(32, 10)))
    options = {"lr": 0.1, "momentum": 0.9}
    artifacts = [
        processes.save(so.SGD(part.parameters(), **options, max_grad_norm=0.5, kernel="portable"), model=part)
        for part in model
    ]
    servers = [processes.serve(artifact, kernel=kernel) for artifact in artifacts]
    reference, norms = torch.optim.SGD(model.parameters(), **options), []

    with connect([server.address for server in servers]) as cluster:
        for batch in [*torch.randperm(len(labels)).split(32), *torch.randperm(len(labels)).split(32)]:
            with dist_autograd.context() as context:
                output = cluster[1].forward(cluster[0].forward(inputs[batch]))
                dist_autograd.backward(context, [nn.functional.cross_entropy(output, labels[batch])])
                assert cluster.step(context)
            reference.zero_grad()
            nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            reference.step()

        assert min(norms) < 0.5 < max(norms)
        assert_close(cluster.pull(), list(model.parameters()))
        predictions = cluster[1].forward(cluster[0].forward(inputs))
        assert not predictions.requires_grad
        assert (predictions.argmax(1) == labels).float().mean() > 0.9
        for server in cluster:
            assert (server.describe()["kernel"], server.describe()["steps"]) == (kernel, len(norms))
            wait_until(lambda server=server: server.describe()["server"]["contexts"] == 0)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_embedding_by_push_and_by_autograd(processes, kernel):
    model = nn.Sequential(nn.Embedding(50, 8, sparse=True), nn.Linear(8, 1))
    artifacts = [
        processes.save(so.Adagrad(part.parameters(), lr=0.1, kernel="portable"), model=part) for part in model
    ]
    servers = [processes.serve(artifact, kernel=kernel) for artifact in artifacts]
    reference, local = torch.optim.Adagrad(model.parameters(), lr=0.1), copy.deepcopy(model)

    with connect([server.address for server in servers]) as cluster:
        for step, rows in enumerate(torch.randint(50, (10, 2, 12))):
            if step < 5:
                nn.utils.vector_to_parameters(
                    nn.utils.parameters_to_vector(cluster.pull()), local.parameters()
                )
                grads = torch.autograd.grad(local(rows).square().sum(), list(local.parameters()))
                assert grads[0].is_sparse
                cluster.push(grads)
            else:
                with dist_autograd.context() as context:
                    outputs = [cluster[1].forward(cluster[0].forward(half)) for half in rows]
                    dist_autograd.backward(context, [torch.stack(outputs).square().sum()])
                    cluster.step(context)
            reference.zero_grad()
            model(rows).square().sum().backward()
            reference.step()
        assert_close(cluster.pull(), list(model.parameters()))


@pytest.mark.parametrize(("kernel", "consistency"), [("portable", "serialized"), ("native", "hogwild")])
def test_packing_keeps_every_shape_dtype_and_gap(processes, kernel, consistency):
    params = [torch.randn(shape) for shape in [(3, 4), (), (200, 100), (0, 2), (5,), (2, 3, 2, 2)]]
    params[-1] = params[-1].contiguous(memory_format=torch.channels_last)
    params += [torch.randn(3, dtype=dtype) for dtype in (torch.float64, torch.complex64, torch.float64)]
    artifact = processes.save(so.Adam(params, kernel="portable"))
    server = processes.serve(artifact, "--consistency", consistency, kernel=kernel)
    reference = torch.optim.Adam(params)

    with connect(server.address) as cluster:
        for step in range(4):
            for index, param in enumerate(params):
                param.grad = None if index % 4 == step else torch.randn_like(param)
            grads = [param.grad for param in params]
            if step > 0:
                grads[0] = grads[0].t().contiguous().t().requires_grad_()
            assert cluster.push(grads)
            reference.step()
            assert_close(cluster.pull(), params)


def test_servers_step_together_or_not_at_all(processes):
    def guarded():
        return so.SGD([torch.zeros(2), torch.zeros(3)], lr=1.0, skip_nonfinite=True, kernel="portable")

    servers = [processes.serve(processes.save(guarded())) for _ in range(2)]
    good = [torch.ones(2), torch.ones(3)] * 2
    with connect([server.address for server in servers]) as cluster:
        with pytest.raises(ValueError, match=rf"{servers[1].address}: gradient 1 has shape \[4\]"):
            cluster.push([*good[:3], torch.ones(4)])
        assert not cluster.push([torch.full((2,), torch.inf), *good[1:]])
        assert [(server.describe()["steps"], server.describe()["skipped"]) for server in cluster] == [
            (0, 1)
        ] * 2

        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(cluster.push, [[grad * size for grad in good] for size in range(40)]))
        assert_close(cluster.pull(), [grad * -sum(range(40)) for grad in good])


def test_options_and_schedule(processes):
    schedule = so.schedules.ReduceLROnPlateau(factor=0.5, patience=0)
    server = processes.serve(processes.save(so.SGD([torch.zeros(1)], schedule=schedule, kernel="portable")))
    with connect(server.address) as cluster:
        cluster[0].set_option(0, "lr", 4)
        for metric in (1.0, 2.0):
            cluster[0].report(metric)
        assert cluster[0].get_option(0, "lr") == 2.0
        cluster.push([torch.ones(1)])
        assert cluster.pull()[0].item() == -2.0
        with pytest.raises(ValueError, match="momentum"):
            cluster[0].get_option(0, "speed")
        with pytest.raises(RuntimeError, match="holds no model"):
            cluster[0].forward(torch.ones(1))


def test_each_connection_has_its_own_server(processes):
    first, second = (processes.serve(processes.save(counter(size))) for size in (1, 2))
    with connect(first.address) as one:
        with connect([second.address, first.address]) as both:
            both.push([torch.ones(2), None])
            assert_close(both.pull(), [-torch.ones(2), torch.zeros(1)])
        assert_close(one.pull(), [torch.zeros(1)])
    with pytest.raises(RuntimeError, match="is closed"):
        one.pull()
    with pytest.raises(ValueError, match="are the same server"):
        connect([first.address, first.address.replace("127.0.0.1", "localhost")])


def test_over_ipv6(processes):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback")
    model, x = nn.Linear(3, 1), torch.randn(3, requires_grad=True)
    artifact = processes.save(so.SGD(model.parameters(), kernel="portable"), model=model)
    with (
        connect(processes.serve(artifact, listen="[::1]:0").address) as cluster,
        dist_autograd.context() as context,
    ):
        dist_autograd.backward(context, [cluster[0].forward(x).sum()])
        assert_close(dist_autograd.get_gradients(context)[x], model.weight[0])


class Span(NamedTuple):
    first: int
    scale: float


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))

    def forward(
        self, x: Tensor, scales: list[float], span: Span, maybe: list[Tensor | None], z: complex | None
    ):
        return x, self.weight, scales, {span.first: span.scale}, maybe, z, "é", [len(maybe)], x.numel() > 0


def test_every_kind_of_argument_and_result(processes):
    model = Mixer()
    artifact = processes.save(so.SGD(model.parameters(), kernel="portable"), model=model)
    tensors = [
        torch.randn(4, 6)[::2, 1::2],
        torch.randn(3, 4).t(),
        torch.ones(1).expand(2, 3),
        torch.randn(3, dtype=torch.complex64).conj(),
        torch.tensor([True, False]),
        torch.randn(2).bfloat16(),
        torch.eye(3).to_sparse(),
        torch.zeros(0, 2),
        torch.tensor(7),
    ]
    with connect(processes.serve(artifact).address) as cluster:
        for x in tensors:
            found = cluster[0].forward(x, (1, torch.inf), Span(3, 2), [None, x], 1 - 2j)
            assert_close((found[:2], found[4]), ((x, model.weight), [None, x]), rtol=0, atol=0)
            assert found[2:4] + found[5:] == ([1.0, torch.inf], {3: 2.0}, 1 - 2j, "é", [2], x.numel() > 0)
            assert not found[1].requires_grad
        assert cluster[0].forward(x, [], (0, 0.5), maybe=[], z=None)[2:6] == ([], {0: 0.5}, [], None)
        with pytest.raises(RuntimeError, match="argument 'scales'"):
            cluster[0].forward(x, ["a"], (0, 0.5), [], None)
        with pytest.raises(TypeError, match="cannot send a set"):
            cluster[0].forward(x, {1.0}, (0, 0.5), [], None)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.unused = nn.Linear(3, 2), nn.Linear(3, 2), nn.Linear(3, 2)
        self.left.bias.requires_grad_(False)

    def forward(self, x: Tensor, extra: dict[str, Tensor], scale: float = 1.0):
        return self.left(x) * scale, {"right": self.right(x + extra["shift"])}, x.argmax()


class TestForward:
    @pytest.fixture(scope="class")
    @staticmethod
    def served(runner, tmp_path_factory):
        torch.manual_seed(0)
        model = TwoHeads()
        with Processes(runner, tmp_path_factory.mktemp("forward")) as processes:
            optimizer = so.SGD(model.parameters(), lr=0.01, weight_decay=0.1, kernel="portable")
            yield processes.serve(processes.save(optimizer, model=model)).address

    @staticmethod
    def check(cluster, loss_of, passes=1):
        """Compares three steps on `loss_of(forward, x)`, and the gradients of x, with local ones."""
        model = TwoHeads()
        for param, value in zip(model.parameters(), cluster.pull(), strict=True):
            param.data = value
        reference = torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.1)
        for _ in range(3):
            x = torch.randn(4, 3, requires_grad=True)
            with dist_autograd.context() as context:
                loss = loss_of(cluster[0].forward, x)
                for left in reversed(range(passes)):
                    dist_autograd.backward(context, [loss], retain_graph=left > 0)
                cluster.step(context)
                remote = dist_autograd.get_gradients(context)[x]
            reference.zero_grad()
            (passes * loss_of(model, x)).backward()
            reference.step()
            assert_close(remote, x.grad)
        assert_close(cluster.pull(), list(model.parameters()))

    @staticmethod
    def loss(forward, x):
        left, named, _ = forward(x, {"shift": x * 2}, scale=3)
        return (left * named["right"]).mean()

    @pytest.mark.parametrize("passes", [1, 2])
    def test_nested_arguments_and_results(self, served, passes):
        with connect(served) as cluster:
            self.check(cluster, self.loss, passes)

    def test_calls_that_the_loss_does_not_use(self, served):
        def loss(forward, x):
            forward(x.detach(), {"shift": x.detach()})
            with torch.no_grad():
                assert not forward(x, {"shift": x})[0].requires_grad
            return self.loss(forward, x)

        with connect(served) as cluster:
            self.check(cluster, loss)

    def test_an_output_that_the_loss_does_not_use_gives_its_parameters_no_gradient(self, served):
        with connect(served) as cluster:
            self.check(cluster, lambda forward, x: forward(x, {"shift": x})[0].square().mean())

    def test_the_gradient_of_an_input_alone_leaves_the_parameters_gradients(self, served):
        def loss(forward, x):
            (slope,) = torch.autograd.grad(self.loss(forward, x), x)
            return self.loss(forward, x + slope)

        with connect(served) as cluster:
            self.check(cluster, loss)

    def test_one_context_id_on_two_connections(self, served):
        # Every trainer has the same worker id, and so the same context ids.
        with connect(served) as one, connect(served) as other, dist_autograd.context() as context:
            before = one.pull()
            loss = self.loss(one[0].forward, torch.randn(4, 3))
            dist_autograd.backward(context, [loss])
            other.step(context)
            assert_close(one.pull(), before, rtol=0, atol=0)
            one.step(context)
            assert not one.pull()[0].equal(before[0])

    def test_a_step_between_forward_and_backward(self, served):
        with connect(served) as cluster, dist_autograd.context() as context:
            x = torch.randn(4, 3, requires_grad=True)
            loss = self.loss(cluster[0].forward, x)
            cluster.push([torch.zeros_like(param) for param in cluster.pull()])
            dist_autograd.backward(context, [loss])
            assert dist_autograd.get_gradients(context)[x].abs().sum() > 0

    def test_errors_leave_the_connection_usable(self, served):
        with connect(served) as cluster:
            one_line = rf"^the server at {served}: (addmm: )?mat1 and mat2 shapes[^\n]*$"
            with pytest.raises(RuntimeError, match=one_line):
                cluster[0].forward(torch.ones(1, 5), {"shift": torch.ones(1)})
            with pytest.raises(RuntimeError, match="missing value for argument 'extra'"):
                cluster[0].forward(torch.ones(1, 3))
            with pytest.raises(ValueError, match="on the meta device"):
                cluster[0].forward(torch.ones(1, 3, device="meta"), {})
            with pytest.raises(RuntimeError, match="Could not find autograd context"):
                cluster.step(12345678)
            self.check(cluster, self.loss)
