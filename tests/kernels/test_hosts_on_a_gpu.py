"""Every host gets the CUDA kernel: the runner, the server, RPC owners and FSDP2. And collectives on a GPU."""

import shutil
import warnings

import pytest
import standin
import torch
import torch.distributed.autograd as dist_autograd
from rank_pool import RankPool
from reference import described
from runner_support import (
    classifier,
    command,
    examples,
    python_loop,
    run,
    save_data,
    save_job,
    train,
    weights,
)
from torch.distributed import rpc

import scriptoptim as so
from scriptoptim._native import places
from scriptoptim.distributed import DistributedOptimizer, broadcast_coalesced, connect

pytestmark = pytest.mark.gpu


@pytest.fixture
def for_cpp():
    """What a program in C++ needs in its environment."""
    return standin.environment() if standin.is_wanted() else {}


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Says whether any process has compiled a CUDA kernel, in a cache that began with none."""
    shared = places.cache_dir()
    for kind in (so.Adam, so.SGD):
        kind([torch.ones(1)], kernel="native")
    monkeypatch.setenv("SCRIPTOPTIM_CACHE", str(tmp_path / "cache"))
    (folder := places.cache_dir() / "kernels").mkdir(parents=True)
    for path in shared.glob("**/*.so"):
        if path.parent in (shared, shared / "kernels"):
            (places.cache_dir() / path.relative_to(shared)).symlink_to(path)
    return lambda: any(folder.glob("*.cubin"))


def test_without_the_cuda_half_the_runner_says_so(for_cpp, runner, tmp_path):
    shutil.copytree(runner.parent, folder := tmp_path / "runner", symlinks=True)
    for link in (*folder.glob("libscriptoptim_*.so"), folder / "kernels"):
        link.unlink()
        if "cuda" not in link.name:
            link.symlink_to(runner.parent / link.name)
    job = save_job(tmp_path / "job.pt", classifier(), native=True)
    arguments = folder / runner.name, job, save_data(tmp_path / "data.pt", examples()), tmp_path / "out.pt"
    result = run(command(*arguments, "--device", "cuda", "--kernel", "native"), for_cpp)
    assert result.returncode != 0 and "libscriptoptim_cuda.so is missing" in result.stderr
    assert not (tmp_path / "out.pt").exists()


def test_the_runner(for_cpp, runner, tmp_path):
    model, data = classifier(), examples()
    job = save_job(tmp_path / "job.pt", model, native=True, max_grad_norm=1e3)
    flags = ["--batch-size", 10, "--no-shuffle", "--device", "cuda"]
    arguments = runner, job, save_data(tmp_path / "data.pt", data), tmp_path / "out.pt", *flags
    assert train(*arguments, env=for_cpp)[-1]["last_step"] == {"native": 0, "portable": 4}
    assert train(*arguments, "--kernel", "native", env=for_cpp)[-1]["last_step"] == {
        "native": 4,
        "portable": 0,
    }
    python_loop(model, torch.optim.Adam(model.parameters(), lr=0.01), data, 1, 10)
    torch.testing.assert_close(weights(tmp_path / "out.pt"), dict(model.state_dict()), check_device=False)


@pytest.mark.stand_in
def test_the_runner_says_when_the_driver_fails(for_cpp, runner, tmp_path):
    job = save_job(tmp_path / "job.pt", classifier(), native=True, state_dtype="8bit")
    arguments = (
        runner,
        job,
        save_data(tmp_path / "data.pt", examples()),
        tmp_path / "out.pt",
        "--device",
        "cuda",
    )
    failing = for_cpp | {"STAND_IN_DRIVER_FAILS": "1"}
    assert train(*arguments, env=failing)[-1]["last_step"] == {"native": 0, "portable": 4}
    with pytest.raises(
        AssertionError, match=r"the CUDA kernel cannot be had: cuInit failed: .* refuses \(code 1\)"
    ):
        train(*arguments, "--kernel", "native", env=failing)


def test_the_server(for_cpp, processes, monkeypatch):
    artifact = processes.save(
        so.SGD([torch.zeros(3000), torch.zeros(5)], lr=0.5, kernel="native", state_dtype="8bit")
    )
    for name, value in for_cpp.items():
        monkeypatch.setenv(name, value)
    with connect(processes.serve(artifact, "--device", "cuda", kernel="auto").address) as server:
        for _ in range(3):
            server.push([torch.ones(3000), torch.ones(5)])
        assert server[0].describe()["last_step"] == {"native": 2, "portable": 0}
        assert [param.unique().tolist() for param in server.pull()] == [[-1.5], [-1.5]]


def under_fsdp(rank, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, copy = classifier().to(device), classifier().to(device)
    fully_shard(model, mesh=init_device_mesh(device, (1,)))
    ours = so.Adam(model.parameters(), lr=0.01, kernel="native")
    data = [tensor.to(device) for tensor in examples()]
    python_loop(model, ours, data, 1, 10)
    python_loop(copy, torch.optim.Adam(copy.parameters(), lr=0.01), data, 1, 10)
    assert described(ours.module)["last_step"] == {"native": 4, "portable": 0}
    torch.testing.assert_close([param.full_tensor() for param in model.parameters()], list(copy.parameters()))


def as_an_owner(rank, device, folder):
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/store", _transports=["uv"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # init_rpc warns of its own code.
        rpc.init_rpc("owner", rank=0, world_size=1, rpc_backend_options=options)
    try:
        param = torch.zeros(3000, device=device, requires_grad=True)
        opt = DistributedOptimizer(so.SGD, [rpc.RRef(param)], lr=0.5, kernel="native")
        for _ in range(3):
            with dist_autograd.context() as context:
                dist_autograd.backward(context, [param.sum()])
                opt.step(context)
        assert param.unique().tolist() == [-1.5]
    finally:
        rpc.shutdown(graceful=False)


@pytest.mark.parametrize("host", [pytest.param("fsdp", marks=pytest.mark.real_gpu), "rpc"])
def test_python_hosts(compiled, host, tmp_path):
    pool = RankPool()  # Its processes must start with this test's environment.
    try:
        if host == "fsdp":
            pool.run(under_fsdp, "cuda", size=1, backend="nccl")
        else:
            pool.run(as_an_owner, "cuda", tmp_path, size=1)
    finally:
        pool.close()
    assert compiled()


def broadcast_on_one_gpu(rank):
    def make(offset):
        return [
            torch.arange(size).add(offset).to("cuda:0", dtype)
            for size in (3, 900)
            for dtype in (torch.half, torch.int)
        ]

    tensors = [*make(rank), torch.full([2], rank)]
    broadcast_coalesced(tensors, buffer_size=1000)
    torch.testing.assert_close(tensors, [*make(0), torch.full([2], 0)])


def trial_on_one_gpu(rank):
    import optuna

    from scriptoptim.tuning import TorchDistributedTrial

    study = optuna.create_study()
    assert 0 <= TorchDistributedTrial(study.ask()).suggest_float("x", 0, 1) <= 1
    assert list(study.trials[0].params) == ["x"]


@pytest.mark.real_gpu
@pytest.mark.parametrize(("backend", "size"), [("gloo", 2), ("nccl", 1)])
def test_broadcast(ranks, backend, size):
    ranks.run(broadcast_on_one_gpu, size=size, backend=backend)


@pytest.mark.real_gpu
def test_a_trial_in_an_nccl_world_of_one(ranks):
    pytest.importorskip("optuna")
    ranks.run(trial_on_one_gpu, size=1, backend="nccl")
