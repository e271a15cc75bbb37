"""What a model's function is called with: the history, the run's tools and the caller's own keywords."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.projections.classification.bodies import is_a_web_page
from firstcause.projections.providers import FORMATS, HISTORY_FIELDS, provider_of_format, sdk_of
from firstcause.recorder.replies import Reply, reply_of, reply_of_an_sdk
from firstcause.recorder.tools import Tool, tool_schemas
from firstcause.recorder.unread_bodies import UnreadBody, mark_unread_bodies

# How to reach the provider is no part of what it was asked, and may hold a credential.
_NOT_RECORDED = re.compile(
    r"model|modelId|timeout|extra_query|client|http_?options|\w*(headers|api_key|credentials|_token)|aws_\w+",
    re.IGNORECASE,
)


class ToolSchemas:
    """Those of a run's last request, which its next most likely repeats."""

    def __init__(self) -> None:
        self._last: tuple[list[Tool], str, bytes] = ([], "", b"[]")

    def of(self, tools: list[Tool], format: str) -> list[Any]:
        """A copy for each request, since a client may change it."""
        described, described_as, encoded = self._last
        if (tools, format) != (described, described_as):
            encoded = codec.dumps(codec.json_safe(tool_schemas(tools, format) if tools else []))
            self._last = tools, format, encoded
        copy: list[Any] = codec.loads(encoded)
        return copy


class Requests:
    """Worked out once for any number of steps."""

    def __init__(
        self, create: Callable[..., Any], format: str | None, vendor: str | None, params: dict[str, Any]
    ) -> None:
        sdk = sdk_of(create)
        self.format = format or (sdk.provider.format if sdk else "openai")
        if self.format not in FORMATS or not params.keys().isdisjoint(HISTORY_FIELDS):
            formats = ", ".join(FORMATS)
            raise Refused("invalid_request", f"ask sends the history from the log, as one of {formats}")
        self._provider = provider = provider_of_format(self.format)
        self._method = sdk.method if sdk and sdk.provider is provider else None
        self._is_of_an_sdk = sdk is not None
        # `functools.wraps` gives a function the name of an SDK's method, whatever it makes of the response.
        self._may_return_text = not (sdk and hasattr(getattr(create, "func", create), "__self__"))
        self._parsers_marking = mark_unread_bodies() if self._may_return_text else 0
        self.vendor = vendor or (sdk.vendor if sdk else None)
        self.recorded = _recorded(params)
        if sdk and isinstance(create, partial):  # or the fields that we add to would replace its own
            history = (provider.history_field, provider.system_field)
            params = {name: each for name, each in create.keywords.items() if name not in history} | params
        self.model = params.get(provider.model_field) or params.get("model")
        self.dialect = provider.dialect_of(str(self.model or ""), self.vendor)
        self._params = params
        self._callers_tools = provider.tools_in(params)
        self._callers_names = {
            name for tool in self._callers_tools for name in provider.names_in(_fields(tool))
        }

    def read_reply(self, response: Any) -> Reply:
        """A function of the user's may return the model's text, or pass on what its client could not read."""
        if self._may_return_text:
            marking, self._parsers_marking = self._parsers_marking, mark_unread_bodies()
            # An SDK that the function has only now imported marked nothing, so a page is asked for again.
            is_in_doubt = marking != self._parsers_marking and is_a_web_page(response)
            if isinstance(response, UnreadBody) or is_in_doubt:
                return reply_of_an_sdk(response)
            if isinstance(response, str):
                return Reply(response)
        return reply_of_an_sdk(response) if self._is_of_an_sdk else reply_of(response)

    @property
    def has_remote_tools(self) -> bool:
        """The provider calls an MCP server by itself, where nothing guards or records a write."""
        given = [self._params, _fields(self._params.get("extra_body")), *map(_fields, self._callers_tools)]
        return any(
            str(each.get("type")).startswith("mcp") or each.get("mcp_servers") or each.get("mcpServers")
            for each in given
        )

    def keywords(
        self, history: dict[str, Any], tools: Iterable[Tool], schemas: ToolSchemas
    ) -> dict[str, Any]:
        """The caller's own schema of a tool stands."""
        own = [tool for tool in tools if tool.name not in self._callers_names]
        described = schemas.of(own, self.format) + self._callers_tools
        request = self._provider.request(history | self._params, described)
        request = self._provider.in_dialect(self.dialect, request)
        return request if self._method is None else self._provider.sdk_keywords(self._method, request)


def _fields(value: Any) -> dict[str, Any]:
    fields = codec.json_safe(value)
    return fields if isinstance(fields, dict) else {}


def _recorded(params: Mapping[str, Any]) -> dict[str, Any]:
    recorded = {name: value for name, value in params.items() if not _NOT_RECORDED.fullmatch(name)}
    if config := _fields(recorded.get("config")):  # where google-genai has its options
        recorded["config"] = {name: each for name, each in _recorded(config).items() if each is not None}
    return recorded
