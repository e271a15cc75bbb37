"""One model turn, and how it is made from whatever a model's function returned."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from pydantic import BaseModel

from firstcause.eventstore.errors import Refused
from firstcause.projections import providers
from firstcause.projections.providers import finishes
from firstcause.projections.providers.provider import with_usual_fields


@dataclass
class Reply:
    """One model turn, whoever made it. A scripted model or a framework can build one itself."""

    content: Any = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """Each has `id`, `name` and `arguments`: an object, or the JSON text that the model wrote."""
    finish_reason: str | None = None
    usage: dict[str, Any] | None = None
    raw: Any = field(default=None, repr=False)
    provider: str | None = None
    model: str | None = None
    request_id: str | None = None
    output: Any = None
    """The content as the `output` schema of `ask` read it."""
    step: int | None = None
    error: dict[str, Any] | None = None
    """An error signal, if the reply failed in a way that its finish reason does not tell."""

    @property
    def data(self) -> dict[str, Any]:
        stored = ("content", "tool_calls", "finish_reason", "usage", "raw", "provider", "model")
        return {name: value for name in stored if (value := getattr(self, name)) not in (None, [])}

    @property
    def is_to_be_continued(self) -> bool:
        """The provider paused the turn, and goes on once it is sent this reply back."""
        return finishes.is_to_be_continued(self.finish_reason) and not self.tool_calls

    @property
    def failure(self) -> dict[str, Any] | None:
        """Why it cannot be used. Arguments that were cut off may still parse, and mean something else."""
        if self.error:
            return self.error
        if not (finishes.is_complete(self.finish_reason) or self.is_to_be_continued):
            return finishes.unfinished(self.finish_reason)
        return providers.failure_in(self.raw, [call.get("id") for call in self.tool_calls])


class ProviderError(Exception):
    """An error that came inside a stream of status 200."""

    def __init__(self, error: Mapping[str, Any]) -> None:
        super().__init__(error.get("message") or "the provider reported an error")
        self.code = error.get("code") or error.get("type")


def as_dict(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    return value


def is_whole(response: Any) -> bool:
    return isinstance(response, Reply | Mapping | BaseModel | str)


def reply_of(response: Any) -> Reply:
    """From any provider's response, text, or a `Reply`'s fields."""
    if isinstance(response, Reply):
        return Reply(**vars(response))
    body = as_dict(response)
    if isinstance(body, str):
        return Reply(body)
    if not isinstance(body, Mapping):
        raise _not_a_response(response)
    if (read := providers.read_reply(body)) is not None:
        reply = Reply(**read)
    elif body.get("error"):
        reply = Reply(**with_usual_fields({}, body))
    elif body and body.keys() <= {each.name for each in fields(Reply)}:
        return Reply(**body)
    else:
        raise _not_a_response(response)
    if body.get("error"):
        reply.error = finishes.reported(body["error"])
    reply.request_id = getattr(response, "_request_id", None) or reply.request_id
    return reply


def reply_of_an_sdk(response: Any) -> Reply:
    """An SDK hands on whatever came with status 200, such as a gateway's page. Bare text is no answer."""
    if isinstance(response, str):
        return Reply(error=finishes.NO_RESPONSE | {"body": str(response)})
    try:
        return reply_of(response)
    except Refused:
        return Reply(error=finishes.NO_RESPONSE)


def _not_a_response(response: Any) -> Refused:
    return Refused("invalid_request", f"not a model's response: {type(response).__name__}; give a Reply")
