"""Sizes, durations and numbers as people write them. Each reader raises ValueError with the cause."""

import math
import re
from datetime import timedelta

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_QUANTITY = re.compile(r"\s*([-+]?(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*([A-Za-z]*)\s*")
_COMPOUND = re.compile(r"\s*(?:\d+(?:\.\d+)?\s*[A-Za-z]+\s*){2,6}")
_SIZE_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("i", 1024), ("ib", 1024))
}
_TIME_UNITS = {
    name: seconds
    for names, seconds in (
        ("ms msec millisecond milliseconds", 0.001),
        (" s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
        ("w week weeks", 604_800),
    )
    for name in names.split(" ")
}


def _quantity(value: object, example: str) -> tuple[float, str]:
    number: float
    if isinstance(value, str):
        if "," in value:
            raise ValueError("a comma could mark decimals or thousands; write 1.5 or 1_500")
        match = _QUANTITY.fullmatch(value)
        if not match:
            raise ValueError(f"expected {example}")
        number, unit = float(match[1]), match[2]
    elif isinstance(value, int | float) and not isinstance(value, bool):
        number, unit = value, ""
    else:
        raise ValueError(f"expected {example}")
    if not 0 <= number < 1e30:
        raise ValueError("it must be a finite number, zero or more")
    return number, unit


def parse_number(value: object) -> float:
    number, unit = _quantity(value, "a number")
    if unit:
        raise ValueError("expected a number with no unit")
    return number


def parse_switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("expected true or false")
    return word in ("true", "yes", "on", "1")


def parse_count(value: object) -> int:
    number = parse_number(value)
    if number != math.floor(number):
        raise ValueError("expected a whole number")
    return int(number)


def parse_size(value: object) -> int:
    """Bytes, from an int or from text such as `64MiB`, `64Mi` or `64 MB`."""
    number, unit = _quantity(value, "a size such as 64MiB")
    if unit.lower() in ("k", "m", "g", "t"):
        prefix = unit.upper()
        raise ValueError(f"{unit!r} could count in 1000s or in 1024s; write {prefix}B or {prefix}iB")
    if unit.lower() not in _SIZE_UNITS:
        raise ValueError(f"{unit!r} is not a unit of size; use B, kB, MB, GB, TB, KiB, MiB, GiB or TiB")
    if _SIZE_UNITS[unit.lower()] == 1 and number != math.floor(number):
        raise ValueError("a number of bytes must be whole; is the unit missing?")
    return round(number * _SIZE_UNITS[unit.lower()])


def parse_duration(value: object) -> float:
    """Seconds, from a number, a timedelta or text such as `500ms`, `30s`, `1h30m` or `7d`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, str) and _COMPOUND.fullmatch(value):
        return sum(map(parse_duration, re.findall(r"[\d.]+\s*[A-Za-z]+", value)))
    number, unit = _quantity(value, "a duration such as 500ms, 30s or 7d")
    if unit == "M":
        raise ValueError("'M' could mean minutes or months; write m or d")
    if unit.lower() not in _TIME_UNITS:
        raise ValueError(f"{unit!r} is not a unit of time; use ms, s, m, h, d or w")
    return float(number * _TIME_UNITS[unit.lower()])


def format_size(size: float) -> str:
    for unit, scale in (("TiB", 1 << 40), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= scale:
            return f"{size / scale:.4g}{unit}"
    return f"{size:.0f}B"


def format_duration(seconds: float) -> str:
    for unit, scale in (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= scale:
            count = seconds / scale
            return f"{count:.0f}{unit}" if count >= 100 else f"{count:.3g}{unit}"
    return f"{seconds * 1000:.3g}ms" if seconds else "0s"
