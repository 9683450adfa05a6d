"""Numbers of bytes, as people read them."""


def readable(size: float) -> str:
    """Write a size in the units that settings use, which are powers of 1024."""
    for unit in ("bytes", "KB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:,.1f} TB"
