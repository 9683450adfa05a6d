"""Not yet stored as data: these types are pickled."""


def split(value: object) -> None:
    return None
