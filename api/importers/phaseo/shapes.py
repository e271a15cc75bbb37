"""What Phaseo saves. The Go SDK writes the Python SDK's fields in PascalCase."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict
from pydantic.alias_generators import to_pascal

from firstcause.api.importers.foreign import Foreign

# Go writes an empty string where Python writes null.
_ABSENT_IF_EMPTY = BeforeValidator(lambda value: value or None)
Text = Annotated[str | None, _ABSENT_IF_EMPTY]
Time = Annotated[datetime | None, _ABSENT_IF_EMPTY]


class _Saved(Foreign):
    model_config = ConfigDict(
        alias_generator=lambda name: to_pascal(name).replace("Id", "ID"), loc_by_alias=False
    )


class Call(_Saved):
    id: str
    name: str
    input: Any = None


class Message(_Saved):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    tool_calls: list[Call] = []
    tool_call_id: Text = None
    is_error: bool = False


class Pending(_Saved):
    call: Call
    kind: Text = None
    reason: Text = None


class Pause(_Saved):
    reason: Text = None
    requested_at: Time = None
    pending_tool_calls: list[Pending] = []


class Run(_Saved):
    id: str
    agent_id: Text = None
    status: str
    messages: list[Message] = []
    result: Any = None
    error: Text = None
    pause: Pause | None = None
    created_at: Time = None
    updated_at: Time = None
    stop_reason: Text = None


class Step(_Saved):
    status: Text = None
    request_id: Text = None
    provider: Text = None
    model: Text = None
    model_attempts: int = 1
    usage: dict[str, Any] | None = None
    error: Text = None
    finish_reason: Text = None


class Result(_Saved):
    run: Run
    steps: list[Step] = []
    messages: list[Message] = []


class RowError(Foreign):
    message: str = ""
    status_code: int | None = None
    code: str | int | None = None
    request_id: Text = None
    retry_after_seconds: float | None = None


class RowMetadata(Foreign):
    agent_id: Text = None
    run_id: Text = None


class Row(Foreign):
    id: str
    timestamp: Time = None
    response: Result | None = None
    error: RowError | None = None
    metadata: RowMetadata | None = None
