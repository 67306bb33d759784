"""Prints a compilation database, with each source by itself. Editors find a header's flags from those."""

import json

from scriptoptim._native import toolchain
from scriptoptim._runner.objects import flags

if __name__ == "__main__":
    command = [*toolchain.compiler(), *flags(), "-c"]
    entries = [
        {"directory": str(toolchain.SOURCES), "file": str(source), "arguments": [*command, str(source)]}
        for source in sorted(toolchain.SOURCES.rglob("*.cpp"))
    ]
    print(json.dumps(entries, indent=1))
