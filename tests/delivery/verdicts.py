from spillq._delivery.judging.classify import Judge


def verdict_on(outcome, hook, now, batch=None):
    """Judge one outcome by itself, with no warning."""
    return Judge(hook, warn=False).verdict_on(outcome, now, batch)
