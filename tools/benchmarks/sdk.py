"""How long C++ takes to make an optimizer by name, in a new process that has loaded an SDK's library."""

import os
import shlex
import statistics
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import scriptoptim as so
from benchmarks.timing import Row
from scriptoptim._sdk import folder as sdk_folder

LIMITS = {
    "make AdamW, the first in a process": 100,
    "make another": 100,
    "another, with a first schedule": None,
}


def run(quick: bool) -> list[Row]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(sdk_folder, "BUILT_IN", {"AdamW": so.AdamW}),
    ):
        sdk, program = sdk_folder.write_sdk(Path(folder, "sdk"), {}, gpu=False), Path(folder, "by_name")
        env = {**os.environ, "PKG_CONFIG_PATH": str(sdk / "lib" / "pkgconfig")}
        flags = subprocess.check_output(
            ["pkg-config", "--cflags", "--libs", "scriptoptim"], env=env, text=True
        )
        source = Path(__file__).with_name("by_name.cpp")
        subprocess.run(["c++", "-std=c++20", source, "-o", program, *shlex.split(flags)], check=True)
        runs = [map(float, subprocess.check_output([program]).split()) for _ in range(3 if quick else 9)]
    medians = map(statistics.median, zip(*runs, strict=True))
    return [
        {"case": case, "value": median, "unit": "ms", "limit": limit}
        for (case, limit), median in zip(LIMITS.items(), medians, strict=True)
    ]
