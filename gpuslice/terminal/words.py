"""Small phrases for reports."""

from collections.abc import Sequence


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def some_of(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def roughly(mib: float, whole_mib: float | None = None) -> str:
    """For totals and measurements, where an exact figure such as 81008Mi would be hard to take in.

    A part of something is given in the unit of the whole.
    """
    scale = whole_mib or mib
    for unit in ("Mi", "Gi", "Ti"):
        if scale < 1024:
            figure = f"{mib:.{0 if unit == 'Mi' else 1}f}".removesuffix(".0")
            return ("under 0.1" if mib and figure == "0" else figure) + unit
        mib, scale = mib / 1024, scale / 1024
    return f"{mib:.1f}".removesuffix(".0") + "Pi"


def age(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def printable(text: str) -> str:
    """Anyone who can write to the cluster can write some of our text, and must not drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
