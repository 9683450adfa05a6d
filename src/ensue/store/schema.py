"""How entries are written in a shared cache. All that is read here may be hostile.

    shared1/blobs/ab/DIGEST   the bytes with that digest, compressed
    shared1/keys/ab/KEY       the key's index: a list of sealed entries, newest first, in MessagePack, compressed

Text travels as bytes, because file names need not be UTF-8. A set of observations travels as a blob of MessagePack.
"""

from __future__ import annotations

import hmac
import re
from collections.abc import Mapping
from typing import Annotated, NamedTuple, TypeVar

from msgspec import DecodeError, Meta, Struct, msgpack

from ensue.fingerprint.digest import of_bytes
from ensue.formats import codec
from ensue.records import Entry, Observed, Origin, Value
from ensue.store.errors import Unusable

PREFIX = "shared1"
LARGEST = 64 << 20  # of an index or a set, inflated: an entry of about 300,000 files
ENTRIES_PER_KEY = 64

Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Size = Annotated[int, Meta(ge=0)]
Seen = dict[bytes, bytes]
T = TypeVar("T")
_DIGEST = re.compile(r"[0-9a-f]{64}")
# The kinds in `observations`, in the forms that can be looked up.
_OBSERVATION = re.compile(rb"[rsdmpvwWcf][^\0]+|h[0-9]{1,7}:[^\0]+|g(?:[^\0]+\0)*(?:\0[^\0]+)*")


class SignedEntry(Struct, array_like=True, frozen=True):
    case: str  # entries of one case saw the same things, so the newest replaces the others
    body: bytes
    signature: bytes


class _Value(Struct, array_like=True):
    digest: Digest
    blob: Digest
    size: Size
    data: bytes | None
    plain: bool
    paths: list[bytes]
    refs: list[bytes]
    dynamic: bool


class _Body(Struct, array_like=True):
    observed: Seen
    sets: list[Digest]
    outputs: dict[bytes, bytes]
    value: _Value | None
    origin: tuple[bytes, bytes, bytes, Annotated[float, Meta(ge=0, le=1e9)]]
    log: Digest | None
    place: bytes
    modes: dict[bytes, int]
    inline: list[bytes]
    sizes: dict[Digest, Size]


class SharedEntry(NamedTuple):
    entry: Entry  # whose `sets` are the digests of their shared form
    sizes: dict[str, int]  # of every file that is not inline


def name_of(area: str, digest: str) -> str:
    return f"{PREFIX}/{area}/{digest[:2]}/{digest}"


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")


def _raw_table(table: Mapping[str, str]) -> dict[bytes, bytes]:
    return {_raw(name): _raw(found) for name, found in sorted(table.items())}


def _text_table(table: Mapping[bytes, bytes]) -> dict[str, str]:
    return {_text(name): _text(found) for name, found in table.items()}


def _observed(seen: Seen) -> Observed:
    if not all(map(_OBSERVATION.fullmatch, seen)):
        raise Unusable("it sent an entry with an observation of an unknown form")
    return _text_table(seen)


def _decode(data: bytes, shape: type[T]) -> T:
    try:
        return msgpack.decode(data, type=shape)
    except (DecodeError, UnicodeDecodeError, RecursionError):
        raise Unusable("it sent an entry that cannot be read") from None


def pack_set(observed: Observed) -> bytes:
    return msgpack.encode(_raw_table(observed))


def unpack_set(data: bytes) -> Observed:
    return _observed(_decode(data, Seen))


def _signature(key: str, body: bytes, secret: str) -> bytes:
    # The key is signed too: else anyone could offer a signed entry as the result of other work.
    return hmac.digest(_raw(secret), f"{PREFIX} {key} {of_bytes(body)}".encode(), "sha256") if secret else b""


def seal(key: str, parcel: SharedEntry, secret: str) -> SignedEntry:
    entry, value = parcel.entry, parcel.entry.value
    body = _Body(
        _raw_table(codec.stored_observations(entry)),
        list(entry.sets),
        _raw_table(entry.outputs),
        value and _Value(*value[:5], [*map(_raw, value.paths)], [*map(_raw, value.refs)], value.dynamic),
        (_raw(entry.origin.run), _raw(entry.origin.host), _raw(entry.origin.time), entry.origin.seconds),
        entry.log or None,
        _raw(entry.place),
        {_raw(path): mode for path, mode in entry.modes.items()},
        list(entry.inline.values()),
        parcel.sizes,
    )
    data = msgpack.encode(body)
    if len(data) > LARGEST - 1024:
        raise Unusable(f"an entry of {len(entry.outputs)} files is too large to share")
    seen = msgpack.encode((_raw_table(entry.observed), body.sets, body.place))
    case = _signature(key, seen, secret).hex()
    return SignedEntry(case or of_bytes(seen), data, _signature(key, data, secret))


def unseal(key: str, sealed: SignedEntry, secret: str) -> SharedEntry | None:
    """Return None for an entry that is not signed with this secret. Raises Unusable."""
    if secret and not hmac.compare_digest(sealed.signature, _signature(key, sealed.body, secret)):
        return None
    body = _decode(sealed.body, _Body)
    run, host, time = (_printable(raw) for raw in body.origin[:3])
    entry = Entry(
        _observed(body.observed),
        tuple(body.sets),
        _text_table(body.outputs),
        _value(body.value) if body.value else None,
        Origin(run, host, time, body.origin[3]),
        body.log or "",
        _text(body.place),
        {_text(path): mode for path, mode in body.modes.items()},
        {of_bytes(data): data for data in body.inline},
        unsigned=not secret,
    )
    entry = codec.with_later_fields(entry)
    if entry.stderr and not _DIGEST.fullmatch(entry.stderr):
        raise Unusable("it sent an entry that cannot be read")
    if entry.files() - entry.inline.keys() != body.sizes.keys():
        raise Unusable("it sent an entry that does not list its files")
    return SharedEntry(entry._replace(commit=_printable(_raw(entry.commit))), body.sizes)


def _printable(raw: bytes) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in _text(raw[:255]))


def _value(one: _Value) -> Value:
    if one.data is not None and (of_bytes(one.data), len(one.data)) != (one.blob, one.size):
        raise Unusable("it sent a value that does not match its digest")
    paths, refs = tuple(map(_text, one.paths)), tuple(map(_text, one.refs))
    return Value(one.digest, one.blob, one.size, one.data, one.plain, paths, refs, one.dynamic)


def unpack_index(data: bytes) -> list[SignedEntry]:
    return _decode(data, list[SignedEntry])[:ENTRIES_PER_KEY]


def pack_index(newest: SignedEntry, others: list[SignedEntry]) -> bytes:
    kept, room = [], LARGEST
    for one in [newest, *(other for other in others if other.case != newest.case)][:ENTRIES_PER_KEY]:
        room -= len(one.case) + len(one.body) + len(one.signature) + 32
        if room >= 0:
            kept.append(one)
    return msgpack.encode(kept)
