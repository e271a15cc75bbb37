"""Names the extra to install when a framework is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str, package: str) -> Iterator[None]:
    """Around the import of a framework's `package`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        advice = f"this integration needs the extra {extra}: pip install 'firstcause[{extra}]'"
        raise ModuleNotFoundError(advice, name=package) from None
