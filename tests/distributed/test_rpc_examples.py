"""The examples of `DistributedOptimizer` and of the server, run as a user runs them."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "tools/examples"


def run(name):
    """The number that ends each line of the output, by the words before it."""
    command = [sys.executable, EXAMPLES / name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            output = process.communicate(timeout=400)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0
    return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in output.splitlines()}


def test_model_parallel():
    assert run("model_parallel.py")["accuracy"] > 0.97


def test_parameter_server():
    printed = run("parameter_server.py")
    assert printed["steps"] == 300
    assert printed["error before"] > 1 and printed["error after"] < 0.01


def test_recommender():
    printed = run("recommender.py")
    assert (printed["steps on the server"], printed["tables stepped natively"]) == (600, 1)
    assert printed["error after"] < printed["error before"] / 10
    assert printed["largest difference from one process"] < 1e-5
