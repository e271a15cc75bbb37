"""Every format that `import` reads. The first one that recognises a record reads it."""

from firstcause.api.importers.coding_agents.claude_code import ClaudeCode
from firstcause.api.importers.coding_agents.codex import Codex
from firstcause.api.importers.format import Format
from firstcause.api.importers.histories.runs import Histories
from firstcause.api.importers.otlp import Traces
from firstcause.api.importers.phaseo import Phaseo
from firstcause.api.importers.pydantic_ai import PydanticAI
from firstcause.api.importers.restore import Exports

FORMAT_NAMES = (
    "Claude Code and Codex sessions; OpenAI, Anthropic, Gemini, ADK, Bedrock, Strands, LangChain, Vercel AI "
    "and pydantic-ai histories; Phaseo runs; OpenTelemetry traces; and firstcause exports"
)

FORMATS: tuple[type[Format], ...] = (
    Exports,
    ClaudeCode,
    Codex,
    Traces,
    Phaseo,
    PydanticAI,
    # Last, since the records of other formats hold lists of messages too.
    Histories,
)
