"""What an import reports: of each run, each fault and each file that it passed over."""

from pydantic import Field

from firstcause.api.importers.format import NothingToImport, Unreadable
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import View

TOO_DEEP = "the JSON is nested too deeply"


class Imported(View):
    run_id: str
    file: str
    position: str = Field(description="Where the record is, as in `line 3` or `line 1, item 12`.")
    events: int
    calls: int
    errors: int
    parent: str | None = Field(default=None, description="The run that started this one, as a sub-agent.")
    new: bool = Field(description="False if the store already held all of it.")


class Broken(View):
    file: str
    position: str
    cause: str

    def __str__(self) -> str:
        return f"{self.file}, {self.position}: {self.cause}"


class Skipped(View):
    """A file in a folder that is of no format that import reads, or a session with nothing of its own."""

    file: str
    cause: str


Outcome = Imported | Broken | Skipped


def refusal(file: str, position: str, error: Unreadable | Refused) -> Broken | Skipped:
    if isinstance(error, NothingToImport):
        return Skipped(file=file, cause=str(error))
    if isinstance(error, Refused) and error.code == "unauthorized":
        raise error  # no later record would fare better
    return Broken(file=file, position=position, cause=str(error))
