"""Records each request that reaches a model, and each that fails, whoever retries it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from firstcause.adapter import AsyncModelCall, Overheard, Recording, finishes
from firstcause.integrations.pydantic_ai.messages import reply_to, response_in

_NOT_RECORDED = ("extra_headers", "timeout")
# Of the models for OpenAI's two APIs, which drop errors, an item's status and unknown items.
_FETCHES = ("_completions_create", "_responses_create", "_responses_retrieve")
_REQUIRES_A_REASON = "openai_chat_streaming_requires_finish_reason"


class RecordedModel(WrapperModel):
    """It stores the events in `unsent` with the next request, and then takes them out."""

    def __init__(self, wrapped: Model, recording: Recording, unsent: list[dict[str, Any]]) -> None:
        super().__init__(wrapped)
        self._recording, self._unsent = recording, unsent

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        overheard = Overheard(self.wrapped, _FETCHES)
        async with self._call_with(model_settings) as call:
            if any(tool.kind == "mcp_server" for tool in model_request_parameters.native_tools):
                self._recording.adapter.refuse_a_replay("the provider would run the tools of an MCP server")
            if recorded := await call.recorded():
                return response_in(recorded)
            response = await overheard.model.request(messages, model_settings, model_request_parameters)
        _suspend_if_paused(response)
        await _judge(call, response, overheard, is_streamed=False)
        return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: Any = None,
    ) -> AsyncIterator[StreamedResponse]:
        self._recording.adapter.refuse_a_replay("its agent streams: replay it without a stream's handler")
        overheard = Overheard(self.wrapped, _FETCHES)
        async with self._call_with(model_settings) as call:
            opening = overheard.model.request_stream(
                messages, model_settings, model_request_parameters, run_context
            )
            async with opening as stream:
                try:
                    yield stream
                finally:
                    so_far = stream.get()
                    call.text, call.request_id = [so_far.text or ""], so_far.provider_response_id
            if self._has_merely_stopped(stream):
                raise ConnectionError(finishes.ENDED_EARLY["message"])
        if stream.get().state in ("interrupted", "incomplete"):
            await call.failed(asyncio.CancelledError())
        else:
            _suspend_if_paused(stream)
            await _judge(call, stream.get(), overheard, is_streamed=True)

    def _has_merely_stopped(self, stream: StreamedResponse) -> bool:
        """It was read to its end, which came before the provider's last word."""
        if not stream._finished:
            return False
        # A chat stream gets `stop` if it had no reason. Snowflake never sends one.
        needs_one = self.profile.get(_REQUIRES_A_REASON, self.system != "snowflake")
        return stream.state == "incomplete" or bool(
            needs_one and not getattr(stream, "_has_finish_reason", True)
        )

    @asynccontextmanager
    async def _call_with(self, settings: ModelSettings | None) -> AsyncIterator[AsyncModelCall]:
        """The capability records a good response, once every hook has had it."""
        params = {name: value for name, value in (settings or {}).items() if name not in _NOT_RECORDED}
        run, provider, model = self._recording.run, self.system[:256], self.model_name[:256]
        async with AsyncModelCall(run, provider, model, params=params, preceded_by=[*self._unsent]) as call:
            self._unsent.clear()
            yield call


async def _judge(
    call: AsyncModelCall, response: ModelResponse, overheard: Overheard[Model], *, is_streamed: bool
) -> None:
    """Raises `Failed` for what would be found too late, or never, once the hooks have had the response.

    `run_stream` gives out its answer and runs its calls before the response is recorded.
    """
    if response.state == "suspended":
        return
    reply, heard = reply_to(response), overheard.reply()
    hidden = None
    if heard and heard.error is not finishes.ENDED_EARLY:
        hidden = heard.error if reply.failure else replace(heard, tool_calls=reply.tool_calls).failure
    if hidden or (is_streamed and reply.failure):
        await call.responded(reply, error=hidden)


def _suspend_if_paused(response: ModelResponse | StreamedResponse) -> None:
    """pydantic-ai continues a suspended response, and does not count a compaction among them."""
    if finishes.is_to_be_continued((response.provider_details or {}).get("finish_reason")):
        response.state = "suspended"
