"""What earlier releases left in tests/storage/released. Its write.py says how the archives were made."""

import tarfile
from pathlib import Path

from tests.support.citus import sql

RELEASES = sorted((Path(__file__).parents[1] / "storage/released").glob("[0-9]*"))


def unpack(archive, folder):
    with tarfile.open(archive) as members:
        for member in members:
            target = folder / member.name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(members.extractfile(member).read())
    return folder


def unmigrated(folder, request):
    """The store in an unpacked folder, which is named after its database."""
    if folder.name == "sqlite":
        return str(folder / "store.db")
    url = request.getfixturevalue("postgres_db")
    lines = (folder / "dump.sql").read_text(encoding="utf-8").split("\n")
    # Left out: what only psql reads, and a setting that servers before 17 lack.
    skipped = ("\\restrict", "\\unrestrict", "SET transaction_timeout")
    sql(url, "\n".join(line for line in lines if not line.startswith(skipped)))
    return url
