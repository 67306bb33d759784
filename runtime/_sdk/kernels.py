"""Compiles rules for every instruction set, for what may run on any CPU of this architecture."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scriptoptim._facts import Source
from scriptoptim._native import cache, cpu
from scriptoptim._native.errors import NoKernel
from scriptoptim._runner.build import JOBS

_log = logging.getLogger("scriptoptim")


def build_for_any_cpu(sources: Mapping[str, Source]) -> set[Path]:
    with ThreadPoolExecutor(JOBS) as pool:
        jobs = []
        for name, source in sources.items():
            try:  # Only this thread reads a rule.
                jobs += [pool.submit(cache.prepare(source, each)) for each in cpu.INSTRUCTION_SETS]
            except NoKernel as error:
                _log.info("%s: stays portable: %s", name, error)
        try:
            return {job.result() for job in jobs}
        finally:
            pool.shutdown(cancel_futures=True)
