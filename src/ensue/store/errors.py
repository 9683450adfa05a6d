"""The failure that concerns one item of a shared cache, as opposed to the cache as a whole."""


class Unusable(Exception):
    """One entry or file is no good. The rest of the shared cache may be."""
