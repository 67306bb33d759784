"""Real server and trainer processes for the tests, all on loopback."""

import itertools
import json
import subprocess
import time
from pathlib import Path

import torch
from process_pool import FORKING

import scriptoptim as so


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def counter(*shapes):
    """An optimizer whose parameters are the sum of what was pushed, negated."""
    return so.SGD([torch.zeros(shape, requires_grad=True) for shape in shapes], lr=1.0, kernel="portable")


class Served:
    def __init__(self, command, log):
        self.log = log
        with open(log, "w") as stderr:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True)
        self.proc = Path(f"/proc/{self.process.pid}")

    def wait_for_start(self):
        line = self.process.stdout.readline()
        assert line, self.log.read_text()
        self.first_line = json.loads(line)
        self.address = self.first_line["listening"]
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()


class Processes:
    """Starts servers and trainers, and leaves none behind."""

    def __init__(self, runner, folder):
        self.runner, self.folder = runner, folder
        self._numbers = itertools.count()
        self._servers, self._trainers = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.kill()
            server.process.stdout.close()
        for trainer in self._trainers:
            trainer.kill()
            trainer.join()

    def save(self, optimizer, **job):
        path = self.folder / f"artifact{next(self._numbers)}.pt"
        so.save(optimizer, path, **job)
        return path

    def serve(self, artifact, *flags, listen="127.0.0.1:0", kernel="portable"):
        if kernel == "native":
            so.load(artifact, kernel="native")  # Builds it.
        command = [self.runner, "serve", artifact, "--listen", listen, "--kernel", kernel, *map(str, flags)]
        self._servers.append(Served(command, self.folder / f"server{next(self._numbers)}.log"))
        return self._servers[-1].wait_for_start()

    def refusal(self, *args):
        """What the server says as it refuses to start."""
        done = subprocess.run([self.runner, "serve", *args], capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stdout) == (2, ""), done.stderr
        return done.stderr

    def trainer(self, function, *args):
        self._trainers.append(FORKING.Process(target=function, args=args))
        self._trainers[-1].start()
        return self._trainers[-1]


def succeeds(trainer):
    trainer.join(180)
    return trainer.exitcode == 0
