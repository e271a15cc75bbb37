"""What is known of an error, and what the store concludes from it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Effect = Literal["read", "write", "idempotent_write"]
Origin = Literal["tool", "model"]
Location = Literal["input", "output", "environment", "planning"]
Category = Literal[
    "network",
    "rate_limit",
    "unavailable",
    "conflict",
    "quota",
    "input",
    "context_length",
    "permission",
    "uncertain_result",
    "data",
    "output",
    "content_policy",
    "declined",
    "configuration",
    "cancelled",
    "unknown",
]
Action = Literal[
    "retry_read",
    "retry_write",
    "fix_argument",
    "request_access",
    "query_receipt",
    "try_other_source",
    "regenerate_with_schema",
    "reduce_context",
    "human",
    "stop",
]

RESTRICTED_FIELDS = ("stack", "body")


class Frozen(BaseModel):
    """Strict on write: a misspelt field is refused, not dropped. Built on first use, for a quick start."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class NotApplied(Exception):
    """A tool's own statement that this attempt changed nothing, so that a write may be sent again.

    Raise it from the error behind it, which is classified as usual.
    """


class Signal(Frozen):
    """An error as its writer saw it. `stack` and `body` are restricted: no default view shows them."""

    code: str | int | None = None
    http_status: int | None = None
    exception: str | None = Field(default=None, description="The dotted class name.")
    exception_bases: list[str] | None = Field(default=None, description="Its base classes, nearest first.")
    provider: str | None = None
    grpc_status: str | int | None = None
    jsonrpc_code: int | None = None
    sqlstate: str | None = None
    exit_code: int | None = Field(default=None, description="Of a command that the tool ran.")
    finish_reason: str | None = None
    phase: Literal["arguments", "output"] | None = None
    headers: dict[str, Any] | None = None
    message: str | None = None
    fields: list[str] | None = Field(
        default=None, description="For a schema error: what was missing or wrong."
    )
    causes: list["Signal"] | None = Field(
        default=None, description="The errors that led to this one, nearest first."
    )
    members: list["Signal"] | None = Field(default=None, description="The errors of an exception group.")
    context: list["Signal"] | None = Field(
        default=None, description="Errors that were being handled at the time."
    )
    resent: bool | None = Field(
        default=None, description="A retry or redirect came before the request that failed."
    )
    not_applied: bool | None = Field(
        default=None, description="The tool's own statement that this attempt changed nothing."
    )
    is_result: bool | None = Field(
        default=None, description="The tool returned this error as its result, as MCP's `isError` does."
    )
    retry_after_s: float | None = Field(
        default=None, description="A wait that the service named outside the headers."
    )
    suggested: Any = Field(default=None, description="A model's guess: kept, never acted on.")
    stack: Any = None
    body: Any = None


class Classification(Frozen):
    """Enough to act on an error, with no credential, stack or body."""

    category: Category
    action: Action
    location: Location | None = None
    outcome_unknown: bool = False
    not_applied: bool = Field(
        default=False, description="The tool, or a rule of the user's, says that the attempt changed nothing."
    )
    code: str | None = None
    operation_id: str | None = None
    max_attempts: Annotated[int, Field(ge=0, lt=2**31)] = 1
    retry_after_s: float | None = Field(default=None, description="The wait that the service asked for.")
    wait_s: float | None = Field(
        default=None, description="The wait to keep: the service's, or backoff with jitter."
    )
    fields: list[str] = []
    basis: str = Field(default="", description="The signal that decided.")
    policy_version: str = ""
    safe_message: str = ""
