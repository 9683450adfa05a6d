"""The failures of a shared cache that callers tell apart. Any other exception counts against the cache as a whole."""


class Unusable(Exception):
    """One entry or file is no good. The rest of the shared cache may be."""


class TooLarge(Unusable):
    """A file has more bytes than it may have."""


class ConditionRefused(Exception):
    """The server answered a conditional write with an error that suggests that it does not know conditions."""
