"""Finds the compressed sections of an object file or program. `gcc -gz` and Go put debug information in such."""

from __future__ import annotations

import os
import struct

_IS_64_BIT, _IS_BIG_ENDIAN = 2, 2
_COMPRESSED = 0x800


def compressed_sections(path: str, head: bytes) -> list[tuple[int, int]]:
    """Return the offset and size of each one's stream. A damaged file has none."""
    is_wide = head[4:5] == bytes([_IS_64_BIT])
    order = ">" if head[5:6] == bytes([_IS_BIG_ENDIAN]) else "<"
    header = order + ("40xQ12xH" if is_wide else "32xI12xH")  # Where the table of sections lies, and their number.
    row = order + ("8xQ8xQQ24x" if is_wide else "8xI4xII16x")  # A section's flags, offset and size.
    before_stream, row_size = 24 if is_wide else 12, struct.calcsize(row)
    try:
        table, count = struct.unpack_from(header, head)
        with open(path, "rb", buffering=0) as file:
            if table and not count:  # A very large number is given as the size of the first section.
                count = struct.unpack(row, os.pread(file.fileno(), row_size, table))[2]
            size = min(count * row_size, os.fstat(file.fileno()).st_size)
            rows = struct.iter_unpack(row, os.pread(file.fileno(), size, table))
    except (struct.error, OverflowError, OSError):
        return []
    return [(offset + before_stream, size - before_stream) for flags, offset, size in rows if flags & _COMPRESSED]
