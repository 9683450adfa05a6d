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
# LZ4, 7z, RAR, compress and Avro; then SquashFS, lzip and ORC. None of them can be opened.
_OTHERS = (b"\x04\x22\x4d\x18", b"7z\xbc\xaf", b"Rar!\x1a", b"\x1f\x9d", b"Obj\x01")
_OTHERS_IN_LETTERS = (b"hsqs", b"LZIP", b"ORC")

ELF, PDF = b"\x7fELF", b"%PDF-"
PDF_STREAMS = (b"stream\nx", b"stream\r\nx")  # Each ends with the first byte of a zlib stream.

INSIDE_ARCHIVES = (GZIP, BZIP2, XZ, ZSTD, ZIP, PARQUET, *PDF_STREAMS)
AT_THE_START = (*INSIDE_ARCHIVES, *ZLIB, LZMA, *TABLES, *_OTHERS, *_OTHERS_IN_LETTERS)
LONGEST = max(map(len, INSIDE_ARCHIVES))

_DEB, _TAR, _TAR_OFFSET = b"!<arch>\ndebian", b"ustar", 257
_PACKED = (*AT_THE_START, _DEB, PDF)
HEAD = _TAR_OFFSET + len(_TAR)
_TAB = 9  # No text has a lower byte.


def is_packed(head: bytes) -> bool:
    """Tell by a file's first `HEAD` bytes whether it is of a kind that holds something compressed."""
    if head.startswith(_OTHERS_IN_LETTERS):  # So may a text, such as "ORCID,name".
        return min(head) < _TAB
    return head.startswith(_PACKED) or head.startswith(_TAR, _TAR_OFFSET)


def may_be_packed(head: bytes) -> bool:
    """Add the kind of which only a few files do."""
    return is_packed(head) or head.startswith(ELF)


def is_packed_file(path: str, head: bytes) -> bool:
    if not head.startswith(ELF):
        return is_packed(head)
    from ensue.store import elf

    return bool(elf.compressed_sections(path, head))


def are_inside(data: bytes) -> bool:
    """Tell whether a stream may start anywhere in some bytes."""
    return any(map(data.__contains__, INSIDE_ARCHIVES))
