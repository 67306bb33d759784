"""Files as a failing disk leaves them."""

import struct
import zipfile


def with_a_flipped_bit(source, target, suffix="data/0"):
    """Copies an archive, with one bit changed in the middle of the first record whose name ends so."""
    contents = bytearray(source.read_bytes())
    with zipfile.ZipFile(source) as archive:
        record = next(record for record in archive.infolist() if record.filename.endswith(suffix))
    start = record.header_offset + 30 + sum(struct.unpack_from("<HH", contents, record.header_offset + 26))
    contents[start + record.compress_size // 2] ^= 0x08
    target.write_bytes(contents)
    return target


def without_checksums(source, target):
    """Copies an archive, with the zeros that torch lists when its checksums are off."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
            new.getinfo(name).CRC = 0
    return target
