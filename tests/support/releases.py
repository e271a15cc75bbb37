"""What earlier releases left in tests/storage/released. Its write.py says how the archives were made."""

import tarfile
from pathlib import Path

RELEASES = sorted((Path(__file__).parents[1] / "storage/released").glob("[0-9]*"))


def unpack(archive, folder):
    with tarfile.open(archive) as members:
        for member in members:
            target = folder / member.name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(members.extractfile(member).read())
    return folder
