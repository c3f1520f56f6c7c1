"""Work that lets go of the GIL, shared with a second core."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from spillq._platform.threads import Thread


def map_on_two_cores[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The helper lives for one call, so there is no pool to tend at a fork or at exit."""
    results: dict[int, R] = {}
    left = iter(range(len(items)))

    def help_out() -> None:
        with suppress(Exception):  # the caller meets the error when it does that item again
            for index in left:
                results[index] = function(items[index])

    helper = Thread.start("spillq-helper", help_out)
    try:
        for index in left:
            results[index] = function(items[index])
    finally:
        if helper:
            helper.join()
    return [results[index] if index in results else function(item) for index, item in enumerate(items)]
