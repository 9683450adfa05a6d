"""Walks a value, and settles the form in which it is digested and stored."""

from __future__ import annotations

from ensue.fingerprint.digest import blake3
from ensue.values.encode import Encoder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ensue.values.encode import Leaf
    from ensue.values.sharing import Mentions


class Canonical:
    """A value as its users will get it, with its digest and the encoder that has walked it."""

    def __init__(self, value: object, leaf: Leaf | None = None) -> None:
        self.value = value
        self.encoder = Encoder(leaf)
        self.root = self.encoder.encode(value)
        # Pickle keeps sharing, which a value needs if it would be vast without.
        self.plain = self.encoder.plain and self.encoder.can_be_expanded()
        self.digest = digest_of_root(self.root if self.plain else self.root + self._settle_sharing())

    def _settle_sharing(self) -> bytes:
        """Remove the sharing that can be removed, and return a description of the rest."""
        mentions = self._mentions()
        if mentions.repeats and self.encoder.can_be_expanded():
            from ensue.values.separate import separated

            apart, encoder = separated(self.value, self.encoder, mentions), Encoder(self.encoder.leaf)
            if apart is not self.value and encoder.encode(apart) == self.root:  # A copy may not be a faithful one.
                self.value, self.encoder = apart, encoder
                mentions = self._mentions()
        return repr(mentions.repeats).encode() if mentions.repeats else b""

    def _mentions(self) -> Mentions:
        from ensue.values.sharing import Mentions

        mentions = Mentions()
        mentions.add(self.value, self.encoder)
        return mentions


def digest_of(value: object, leaf: Leaf | None = None) -> str:
    """Digest a value by type and content, however its sets iterate and whatever its plain data shares.

    `leaf` is asked first about each object that is not an exact builtin scalar or container; a text that it returns
    stands for the object.
    """
    return Canonical(value, leaf).digest


def digest_of_root(root: bytes) -> str:
    return blake3(b"value/1" + root).hexdigest()
