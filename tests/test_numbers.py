from random import Random

import pytest

from spillq._numbers import PAGE, NumberSet, bits_of, flags_of, spans_of


def test_bits_and_spans_describe_the_same_numbers():
    numbers = [5, 6, 9, 12, 13]
    assert flags_of(bits_of(numbers), 10) == bytes([1, 1, 0, 0, 1, 0, 0, 1, 1, 0])
    assert spans_of(numbers) == [(5, 7), (9, 10), (12, 14)]


@pytest.mark.parametrize("seed", range(5))
def test_a_number_set_agrees_with_a_plain_set(seed):
    rng, numbers, model = Random(seed), NumberSet(), set()
    for _ in range(200):
        start = rng.randrange(4 * PAGE)
        span = range(start, start + rng.choice([1, 50, PAGE, 2 * PAGE]))
        if rng.random() < 0.5:
            numbers.clear(span.start, span.stop)
            model -= set(span)
        else:
            added = span if rng.random() < 0.3 else sorted(rng.sample(span, (len(span) + 9) // 10))
            numbers.add(added)
            model |= set(added)
        low = rng.randrange(6 * PAGE)
        inside = [number for number in range(low, low + 3000) if number in model]
        assert numbers.bits(low, low + 3000) == sum(1 << number - low for number in inside)
        assert sorted({n for it in numbers.spans_within(low, low + 3000) for n in range(*it)}) == inside
        assert (numbers.first_from(low) or [None])[0] == min((n for n in model if n >= low), default=None)
        assert (low in numbers, bool(numbers)) == (low in model, bool(model))
