"""What torch does not check of its archives: the checksums, and that it can read the code that it wrote."""

import io
import re
import zipfile
import zlib
from typing import IO

from scriptoptim.scripted import jit

_CHUNK = 1 << 20
_TRIAL_CODE = """\
class Trial(Module):
  __parameters__ = []
  __buffers__ = []
  def mention(self: __torch__.scriptoptim_trial.Trial{arguments}) -> NoneType:
    return None
"""
# An instance of that class, with no attributes.
_TRIAL_PICKLE = b"\x80\x02c__torch__.scriptoptim_trial\nTrial\n)\x81}b."
_ADVICE = (
    "TorchScript saves only ASCII in the names of classes and submodules and in the strings of a method, and "
    "no argument named 'torch' or 'ops'"
)

# The code that has passed, by its checksums. A run saves the same many times.
_loadable: set[tuple[tuple[str, int], ...]] = set()


def damaged_record(file: str | IO[bytes]) -> str | None:
    """The first record that fails its checksum. One of 0 passes: torch writes that when checksums are off."""
    with zipfile.ZipFile(file) as archive:
        for record in archive.infolist():
            if record.CRC != 0:
                try:
                    with archive.open(record) as contents:
                        while contents.read(_CHUNK):
                            pass
                except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
                    return record.filename.partition("/")[2]
    return None


def _trial(archive: zipfile.ZipFile, records: list[zipfile.ZipInfo]) -> IO[bytes]:
    """An archive with these records, whose module has no tensors and makes torch compile every class."""
    classes: list[str] = []
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as trial:
        for record in records:
            trial.writestr(record.filename, contents := archive.read(record))
            if source := re.fullmatch(r"archive/code/(.*)\.py", record.filename):
                names = re.findall(r"^class ([^\s(:]+)", contents.decode(errors="replace"), re.MULTILINE)
                classes += [f"{source[1].replace('/', '.')}.{name}" for name in names]
        arguments = "".join(f",\n    argument{index}: {name}" for index, name in enumerate(classes))
        trial.writestr("archive/code/__torch__/scriptoptim_trial.py", _TRIAL_CODE.format(arguments=arguments))
        trial.writestr("archive/data.pkl", _TRIAL_PICKLE)
    buffer.seek(0)
    return buffer


def _where(error: Exception) -> str:
    text = error.object.decode(errors="replace") if isinstance(error, UnicodeDecodeError) else str(error)
    marked = re.search(r"^(.*)\n *~+ <--- HERE", text, re.MULTILINE)
    return f"at `{marked[1].strip()}`" if marked else f"with '{text.strip().splitlines()[0]}'"


def check_loadable(file: IO[bytes]) -> None:
    """Raises ValueError if torch would fail on the code of the module in `file`. Reads none of its state."""
    with zipfile.ZipFile(file) as archive:
        records = [record for record in archive.infolist() if not record.filename.startswith("archive/data")]
        code = tuple((record.filename, record.CRC) for record in records if record.filename.endswith(".py"))
        if code in _loadable:
            return
        trial = _trial(archive, records)
    try:
        jit.load(trial, map_location="cpu")
    except (RuntimeError, UnicodeDecodeError) as error:
        raise ValueError(
            f"nothing was saved, as torch could not load the file again: it stops {_where(error)}. {_ADVICE}"
        ) from None
    _loadable.add(code)
