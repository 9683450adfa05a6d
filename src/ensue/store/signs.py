"""The first bytes by which compressed files and archives are known."""

from __future__ import annotations

GZIP = b"\x1f\x8b\x08"
ZLIB = (b"x\x01", b"x^", b"x\x9c", b"x\xda")
BZIP2 = b"BZh"
XZ = b"\xfd7zXZ"
LZMA = b"]\x00\x00"
ZSTD = b"\x28\xb5\x2f\xfd"
ZIP = b"PK\x03\x04"
PARQUET = b"PAR1\x15"
TABLES = (PARQUET, b"ARROW1")
# LZ4, 7z, RAR, SquashFS, compress, lzip, Avro and ORC, none of which can be opened.
_OTHERS = (b"\x04\x22\x4d\x18", b"7z\xbc\xaf", b"Rar!\x1a", b"hsqs", b"\x1f\x9d", b"LZIP", b"Obj\x01", b"ORC")

INSIDE_ARCHIVES = (GZIP, BZIP2, XZ, ZSTD, ZIP, PARQUET)
AT_THE_START = (*INSIDE_ARCHIVES, *ZLIB, LZMA, *TABLES, *_OTHERS)
LONGEST = max(map(len, INSIDE_ARCHIVES))

_DEB, _TAR, _TAR_OFFSET = b"!<arch>\ndebian", b"ustar", 257
HEAD = _TAR_OFFSET + len(_TAR)


def is_packed(head: bytes) -> bool:
    """Tell by a file's first `HEAD` bytes whether it may hold anything compressed."""
    return head.startswith((*AT_THE_START, _DEB)) or head.startswith(_TAR, _TAR_OFFSET)
