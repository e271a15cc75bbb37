"""What a provider's module declares. It knows its API by shape, and imports no SDK."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypedDict

from firstcause.eventstore.events import MAX_NAME_LENGTH
from firstcause.projections.providers.calls import CallIds
from firstcause.projections.providers.history import Message, Reply
from firstcause.projections.providers.parts import text_of
from firstcause.projections.providers.raw import Block, said_in
from firstcause.projections.providers.sent import (
    BrokenHistory,
    Fit,
    HistoryWriter,
    SentCall,
    SentHistory,
    SentResult,
)

_WHOLE_NUMBER = re.compile(r"([0-9]{1,18})(?:\.0+)?")
_MOST_TOKENS = 2**38


class ReplyFields(TypedDict, total=False):
    """The fields of a `firstcause.Reply` that a response gives."""

    content: Any
    tool_calls: list[dict[str, Any]]
    finish_reason: str | None
    usage: dict[str, Any] | None
    raw: Any
    model: str | None
    request_id: str | None
    error: dict[str, Any] | None


class Tokens(NamedTuple):
    """What one request used. Input includes what was cached, and output includes reasoning."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    """The part of `cache_write` that is kept for an hour, and costs more."""
    reasoning: int = 0
    """The part of `output` that was reasoning, if the provider tells."""

    def with_cache_in_input(self, total: int) -> "Tokens":
        """For an API whose input leaves the cache out. A gateway that includes it shows so by its total."""
        cached = self.cache_read + self.cache_write
        is_included = total == self.input + self.output and self.input >= cached
        return self if is_included else self._replace(input=self.input + cached)

    def with_parts_in_wholes(self) -> "Tokens":
        """For a span's counts, where a part that is larger than its whole was left out of it."""
        cached = self.cache_read + self.cache_write
        return self._replace(
            input=self.input + (cached if cached > self.input else 0),
            output=self.output + (self.reasoning if self.reasoning > self.output else 0),
        )


class Stream(ABC):
    """Gathers chunks into the response that the provider would have sent whole."""

    is_complete = False
    """A stream that merely stops has not said all that it had to say."""

    @abstractmethod
    def add(self, chunk: Mapping[str, Any]) -> str:
        """Returns the text that the chunk adds to the answer."""

    @abstractmethod
    def response(self) -> dict[str, Any] | None:
        """What has arrived, if that is enough to make a response of."""


class Rendering(ABC):
    """A history in one provider's form, which grows turn by turn. It never changes the turns."""

    def __init__(self, outputs: "Outputs", as_sent: bool, dialect: str | None) -> None:
        self.outputs = outputs
        self.dialect = dialect
        self.as_sent = as_sent
        """The run was imported from this very format, so each turn's `raw` is its message."""
        self.items: list[Block] = []
        """The messages so far. Another turn changes none of them but the last."""

    @abstractmethod
    def add(self, turn: Message | Reply) -> None: ...

    @abstractmethod
    def fields(self, items: list[Block]) -> dict[str, Any]:
        """The request fields that hold these items, and the system prompt where that stands apart."""


class Provider(ABC):
    format: ClassVar[str]

    # Requests

    sdk_modules: ClassVar[Mapping[str, str | None]]
    """How the name begins of each module with an SDK's methods, and the provider that a run then records."""
    sdk_method: ClassVar[str] = ""
    """How the names of those methods begin, if the module has others too."""
    model_field: ClassVar[str] = "model"
    history_field: ClassVar[str]
    system_field: ClassVar[str] = "system"
    rendering: ClassVar[type[Rendering]]

    @abstractmethod
    def tool_schemas(self, tools: list[Block]) -> list[Block]:
        """A request's `tools`, from each tool's `name`, `parameters` and, if it has one, `description`."""

    def tools_in(self, params: Mapping[str, Any]) -> list[Any]:
        """The tools that a caller gave among its own keywords."""
        return list(params.get("tools") or ())

    def names_in(self, tool: Block) -> list[Any]:
        """Those of the functions that an item of `tools` declares."""
        return [tool.get("name")]

    def request(self, fields: dict[str, Any], tools: list[Any]) -> dict[str, Any]:
        """A transcript and the caller's keywords, with these as all the tools."""
        return fields | {"tools": tools} if tools else fields

    def dialect_of(self, model: str, vendor: str | None) -> str | None:
        """Names the variant of the format that this model's server takes, if it is not the usual one."""
        return None

    def in_dialect(self, dialect: str | None, request: dict[str, Any]) -> dict[str, Any]:
        """What the dialect asks of a whole request. The rendering sees to what it asks of each turn."""
        return request

    def with_bytes(self, transcript: dict[str, Any]) -> dict[str, Any]:
        """With bytes in place of base64, if its SDK takes only those."""
        return transcript

    def with_base64(self, transcript: dict[str, Any]) -> dict[str, Any]:
        """Undoes `with_bytes`, for JSON."""
        return transcript

    def sdk_keywords(self, method: str, request: dict[str, Any]) -> dict[str, Any]:
        """What the SDK's method of this name is called with, to send these request fields."""
        return request

    # Responses

    chunk_types: ClassVar[tuple[str, ...]] = ()
    """How the `type` of each of its chunks begins, if they have one."""
    stream: ClassVar[type[Stream]]

    def stream_in(self, response: Mapping[str, Any]) -> tuple[Any, str | None] | None:
        """The stream and the request's id, if the SDK returns them inside a mapping."""
        return None

    def is_chunk(self, chunk: Mapping[str, Any]) -> bool:
        return str(chunk.get("type")).startswith(self.chunk_types)

    @abstractmethod
    def read_reply(self, response: Mapping[str, Any]) -> ReplyFields | None:
        """None if the response is not of this format."""

    usage_names: ClassVar[frozenset[str]]
    """A usage that has none of these is in other words, and `count_usage` is spared it."""

    @abstractmethod
    def count_usage(self, usage: Mapping[str, Any]) -> Tokens:
        """Each count is 0 if the usage does not give it in this format's words."""

    # The model's output, wherever it is met: in a response, a stored `raw`, a history or a trace

    @abstractmethod
    def output_in(self, holder: Block) -> Any:
        """What a response or message of this format has one level nearer to the output, or else None.

        An object that is itself the output is returned as it is.
        """

    def wrote(self, block: Block) -> bool:
        """Whether this block, in a list that is a model's output, shows the list to be of this format."""
        return False

    def failure_in(self, output: Any, call_ids: Collection[Any]) -> dict[str, Any] | None:
        """The error signal of output that cannot be used, whatever the finish reason says."""
        return None

    @abstractmethod
    def call_in(self, block: Block) -> SentCall | None:
        """The call that this block asks the client to answer. Never raises."""

    @abstractmethod
    def result_in(self, block: Block) -> SentResult | None:
        """The tool's result that this block or message is. Never raises."""

    # Histories that other programs saved. A provider that recognises none is never asked to read one.

    def is_message(self, item: Block) -> bool:
        return False

    def fit(self, history: SentHistory) -> Fit:
        return Fit.NONE

    def system_in(self, holder: Block) -> Any:
        """The content of a system prompt that stands beside the history, or else None."""
        prompt = holder.get(self.system_field)
        return prompt if isinstance(prompt, str | list) else None

    def read_history(self, messages: list[Any], writer: HistoryWriter) -> None:
        raise BrokenHistory(f"a history in the format {self.format} cannot be imported")


class Outputs:
    """Tells by its shape which provider wrote a reply's `raw`, since the log does not say."""

    def __init__(self, providers: Sequence[Provider]) -> None:
        self._providers = providers

    def own_blocks(self, reply: Reply, format: str) -> list[Block]:
        """The reply's blocks if they are of that format. A chat message counts as one block."""
        written_in, blocks = self._recognise(_raw_of(reply))
        return blocks if written_in == format else []

    def spoken(self, reply: Reply) -> str:
        """What the model said aloud: no reasoning and no calls."""
        if isinstance(reply.content, str):
            return reply.content
        written_in, blocks = self._recognise(_raw_of(reply) if reply.content is None else reply.content)
        if written_in is None:
            return text_of(reply.content, "")
        return "".join(map(said_in, blocks))

    def _recognise(self, raw: Any) -> tuple[str | None, list[Block]]:
        if isinstance(raw, dict):
            for provider in self._providers:
                if (output := provider.output_in(raw)) is not None:
                    return (provider.format, [raw]) if output is raw else self._recognise(output)
        elif isinstance(raw, list) and all(isinstance(block, dict) for block in raw):
            for provider in self._providers:
                if any(map(provider.wrote, raw)):
                    return provider.format, raw
        return None, []


def _raw_of(reply: Reply) -> Any:
    # A writer may have put the provider's blocks in `content`.
    return reply.content if reply.raw is None and isinstance(reply.content, list) else reply.raw


def logged_calls(calls: list[SentCall | None]) -> list[dict[str, Any]]:
    """A reply's `tool_calls`. Gemini and some compatible servers leave the id out."""
    made = list(filter(None, calls))
    ids = CallIds(MAX_NAME_LENGTH)
    ids.uses = {call.id: 1 for call in made if _is_storable(call.id)}
    # An id that comes twice stays so, since the run must not guess which call a result is for.
    return [
        call.as_logged(call.id if _is_storable(call.id) else ids.take(str(call.id or f"call_{number}")))
        for number, call in enumerate(made)
    ]


def _is_storable(call_id: Any) -> bool:
    return isinstance(call_id, str) and 0 < len(call_id) <= MAX_NAME_LENGTH


def with_usual_fields(reply: ReplyFields, response: Mapping[str, Any]) -> ReplyFields:
    """Adds what most APIs call `usage`, `model` and `id`."""
    reply["usage"] = response.get("usage")
    reply["model"] = response.get("model") or None
    reply["request_id"] = response.get("id") or None
    return reply


def tokens(usage: Any, *path: str) -> int:
    """Whatever a writer put at this place in a usage, as a count that is safe to add up."""
    for name in path:
        usage = usage.get(name) if type(usage) is dict or isinstance(usage, Mapping) else None
        if usage is None:
            return 0
    if isinstance(usage, float | str):  # pandas and Protocol Buffers save 100 as `100.0` or as `"100"`
        usage = int(whole[1]) if (whole := _WHOLE_NUMBER.fullmatch(str(usage))) else None
    return usage if type(usage) is int and 0 <= usage < _MOST_TOKENS else 0
