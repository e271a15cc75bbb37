"""Every format that `import` reads. The first one that recognises a record reads it."""

from firstcause.api.importers.format import Format
from firstcause.api.importers.histories.runs import Histories
from firstcause.api.importers.otlp import Traces
from firstcause.api.importers.phaseo import Phaseo
from firstcause.api.importers.pydantic_ai import PydanticAI
from firstcause.api.importers.restore import Exports

FORMATS: tuple[type[Format], ...] = (
    Exports,
    Traces,
    Phaseo,
    PydanticAI,
    # Last, since the records of other formats hold lists of messages too.
    Histories,
)
