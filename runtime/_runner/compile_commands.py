"""Prints a compilation database, with each source by itself. Editors find a header's flags from those."""

import json

from scriptoptim._native import places, toolchain
from scriptoptim._runner.objects import flags

if __name__ == "__main__":
    command = [*toolchain.compiler(), *flags(), "-Wall", "-Wextra", "-c"]
    entries = [
        {"directory": str(places.SOURCES), "file": str(source), "arguments": [*command, str(source)]}
        for source in sorted(places.SOURCES.rglob("*.cpp"))
    ]
    print(json.dumps(entries, indent=1))
