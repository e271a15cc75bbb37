"""Turns a scenario that hangs into one that is reported."""

import signal
from contextlib import contextmanager

LONGEST_S = 60
_AGAIN_S = 1


class Hung(BaseException):
    """No `Exception`, so that the code that hangs does not take it for a failure to retry."""


@contextmanager
def limited():
    """Raises `Hung` in the main thread, again and again, since what cleans up may hang as well."""

    def bark(*_):
        raise Hung

    before = signal.signal(signal.SIGALRM, bark)
    signal.setitimer(signal.ITIMER_REAL, LONGEST_S, _AGAIN_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def limit_this_fork():
    """A fork inherits no timer."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, LONGEST_S / 2)
