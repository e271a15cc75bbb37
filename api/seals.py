"""A seal, given as itself or as its file."""

import os
from pathlib import Path

from firstcause.eventstore.errors import Refused
from firstcause.projections.proof.seals import parse_seal
from firstcause.projections.proof.views import Seal

SealOrPath = Seal | str | os.PathLike[str]


def load_seal(seal: SealOrPath) -> Seal:
    if isinstance(seal, Seal):
        return seal
    try:
        return parse_seal(Path(seal).read_bytes())
    except OSError as error:
        raise Refused(
            "invalid_request", f"the seal {str(seal)[:200]} cannot be read: {error.strerror}"
        ) from None
