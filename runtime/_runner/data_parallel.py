"""The scripted collectives, saved and written out as C++, so that the runner carries them inside it.

Jobs do not hold them: a job must load where torch has no distributed support, and cannot gain methods later.
"""

import io
from pathlib import Path

from scriptoptim.scripted import jit

_SCRIPTS = ("parallel/data_parallel", "parallel/collectives", "parallel/buckets", "tensors")
# The files that decide what `source` returns.
INPUTS = [Path(__file__), *(Path(jit.__file__).parent / f"{name}.py" for name in _SCRIPTS)]


def source() -> str:
    """Defines the function that ranks/channel.cpp declares."""
    from scriptoptim.scripted.parallel.buckets import Bucket
    from scriptoptim.scripted.parallel.data_parallel import DataParallel

    jit.script(Bucket)
    archive = io.BytesIO()
    jit.save(jit.script(DataParallel()), archive)
    data = archive.getvalue()
    literal = "".join(f"\\{byte:o}" for byte in data)
    return (
        "#include <string>\n"
        "namespace scriptoptim {\n"
        f'std::string saved_collectives() {{ return {{"{literal}", {len(data)}}}; }}\n'
        "}\n"
    )
