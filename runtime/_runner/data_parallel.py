"""The scripted collectives, saved and written out as C++, so that the runner carries them inside it.

Jobs do not hold them: a job must load where torch has no distributed support, and cannot gain methods later.
`places.runner_dir` lists the scripts that go in.
"""

import io

from scriptoptim.scripted import jit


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
