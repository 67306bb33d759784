"""Steps from C++ beside libtorch's `torch::optim`, and epochs in the runner beside a Python loop."""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from examples.digits import classifier, digits

import scriptoptim as so
from benchmarks.timing import Row, row
from benchmarks.workloads import shapes

_EPOCHS, _BATCH_SIZE = 20, 32


def _lines(*command: object) -> list[str]:
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout.splitlines()


def build(artifact: Path) -> Path:
    return Path(_lines(sys.executable, "-m", "scriptoptim", "build", artifact)[-1])


def _program(package: Path) -> Path:
    here = Path(__file__).parent
    folder = here.parent.parent / "build" / "bench" / package.parent.name / package.name
    _lines("cmake", "-S", here, "-B", folder, f"-DCMAKE_PREFIX_PATH={package}", "-DCMAKE_BUILD_TYPE=Release")
    _lines("cmake", "--build", folder)
    return folder / "from_cpp"


def _steps(folder: Path, thread_counts: list[int]) -> Iterator[Row]:
    artifact = folder / "optimizer.pt"
    for rule, options in {"Adam": {}, "SGD": {"momentum": 0.9}, "RMSprop": {}}.items():
        program = None
        for workload in ("mlp", "tiny", "dcgan"):
            params = [torch.randn(shape, requires_grad=True) for shape in shapes(workload)]
            so.save(getattr(so, rule)(params, **options), artifact)
            program = program or _program(build(artifact).parent)
            for threads in thread_counts:
                times = json.loads(_lines(program, artifact, rule, threads)[-1])
                peer = {"torch::optim": times["torch::optim"]}
                for kernel in ("native", "portable"):
                    yield row(f"{workload} {rule}, {kernel}", times[kernel], peer, None, threads=threads)


def _python_epochs(
    model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int
) -> list[float]:
    opt = torch.optim.Adam(model.parameters(), fused=True)
    seconds = []
    for _ in range(epochs):
        start = time.perf_counter()
        for x, y in zip(images.split(_BATCH_SIZE), labels.split(_BATCH_SIZE), strict=True):
            opt.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            opt.step()
        seconds.append(time.perf_counter() - start)
    return seconds


def _epochs(folder: Path, thread_counts: list[int]) -> Iterator[Row]:
    torch.manual_seed(0)
    training, _ = digits()
    job, data, out = folder / "job.pt", folder / "digits.pt", folder / "out.pt"
    model = classifier()
    so.save(so.Adam(model.parameters()), job, model=model, loss=torch.nn.CrossEntropyLoss())
    torch.save(training, data)
    flags = ["--data", data, "--out", out, "--no-shuffle", "--batch-size", _BATCH_SIZE]
    train = [build(job), "train", job, *flags]
    _lines(*train)
    _python_epochs(model, *training, 1)
    torch.testing.assert_close(so.load(out).params(), list(model.parameters()), rtol=1e-4, atol=1e-5)
    for threads in thread_counts:
        torch.set_num_threads(threads)
        ours, theirs = [], []
        for _ in range(5):
            ours += epoch_seconds(*train, "--epochs", _EPOCHS, "--threads", threads)
            theirs += _python_epochs(classifier(), *training, _EPOCHS)
        yield row(
            "digits epoch in the runner",
            statistics.median(ours),
            {"Python, fused": statistics.median(theirs)},
            2.0,
        )


def epoch_seconds(*command: object) -> list[float]:
    ends = [0.0, *(json.loads(line)["seconds"] for line in _lines(*command)[:-1])]
    return [end - start for start, end in itertools.pairwise(ends)]


def run(quick: bool) -> Iterator[Row]:
    thread_counts = sorted({1, torch.get_num_threads()})
    with tempfile.TemporaryDirectory() as folder:
        yield from _steps(Path(folder), thread_counts)
        yield from _epochs(Path(folder), thread_counts)
