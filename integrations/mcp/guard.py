"""The life of one tool call: held until the gate lets it start, forwarded once, and recorded."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from cachetools import LRUCache
from mcp.shared.inbound import mcp_param_headers, validate_mcp_param_headers, x_mcp_header_map
from mcp.types import INTERNAL_ERROR, INVALID_PARAMS

from firstcause import Refused, Store, Unavailable, events
from firstcause.adapter import ProxyReceipt, codec
from firstcause.integrations.mcp.attempts import Attempt, Attempts
from firstcause.integrations.mcp.calls import Call, GuardedTool
from firstcause.integrations.mcp.gate import Arrival, Gate, Wait, unless_overtaken
from firstcause.integrations.mcp.json_values import MISSING, Json, object_in, value_at
from firstcause.integrations.mcp.relay import Relay, Request, first_of
from firstcause.integrations.mcp.replies import (
    OPERATION_ID,
    Answer,
    Reply,
    approved_arguments_note,
    error_reply,
    outcome_in,
    with_note,
)
from firstcause.integrations.mcp.rules import Rules
from firstcause.integrations.mcp.runs import Runs, Standing, event_of_call
from firstcause.integrations.mcp.tidying import tidy
from firstcause.integrations.mcp.upstream import Exchange, version_in

logger = logging.getLogger("firstcause.mcp")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.5
_FINISH_S = 600
"""How long a write may go on once its client has left."""
_OUTAGE_S = 600
"""How long an outcome is sent again while the store is unreachable."""
_OUTAGE_AT_EXIT_S = 60
_TIDY_EVERY_S = 60
_DOUBTS_REMEMBERED = 10_000


class Guard:
    def __init__(self, store: Store, rules: Rules, secrets: Collection[str]) -> None:
        self._rules, self._settings = rules, rules.settings
        self._runs = Runs(store, rules.name, secrets)
        self._attempts = Attempts(self._runs, self._settings.lease_s)
        self._gate = Gate(self._runs, self._attempts, self._settings)
        self._first_seen: LRUCache[tuple[str, int], float] = LRUCache(_DOUBTS_REMEMBERED)
        self._unrecorded: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with self._attempts.kept():
            tidying = asyncio.create_task(self._tidy())
            try:
                yield
            finally:
                tidying.cancel()
                if self._unrecorded:
                    await asyncio.wait(self._unrecorded, timeout=_OUTAGE_AT_EXIT_S)

    async def _tidy(self) -> None:
        while True:
            with suppress(Unavailable, Refused):
                await asyncio.to_thread(tidy, self._runs, self._settings.repeat_window_s)
            await asyncio.sleep(_TIDY_EVERY_S)

    async def call(self, relay: Relay, request: Request) -> Reply:
        hold_until = time.monotonic() + self._settings.hold_s
        call = await self._read(relay, request)
        if isinstance(call, Reply):
            return call
        arrival = Arrival()
        try:
            verdict = await self._hold(relay, request, call, arrival, hold_until)
        except (Unavailable, Refused) as error:
            logger.error("a call of %r could not be recorded: %s", call.tool.name, error)
            if not (call.tool.writes or call.approval_reason):
                return await relay.reply_unless_abandoned(_send(relay, request, call), request)
            cause = error.detail if isinstance(error, Refused) else "the store cannot be reached"
            verdict = Answer(
                "not_recorded", f"This call has not been made, since it was not recorded: {cause}."
            )
            arrival.has_run = True
        if isinstance(verdict, Attempt):
            return await self._forward(relay, request, verdict)
        if isinstance(verdict, Reply):
            return verdict
        if not arrival.has_run:
            with suppress(Unavailable, Refused):
                await asyncio.to_thread(self._runs.note_answer, call, verdict)
        return verdict.reply(call.tool, is_modern=version_in(request.params) is not None)

    async def _read(self, relay: Relay, request: Request) -> Call | Reply:
        params = request.params
        name, arguments = params.get("name"), params.get("arguments")
        is_name = (
            isinstance(name, str) and 0 < len(name) <= events.MAX_NAME_LENGTH and codec.is_plain_text(name)
        )
        if not (is_name and isinstance(arguments, dict | None)):
            return error_reply(
                INVALID_PARAMS, "tools/call needs a tool's name, and its arguments as an object"
            )
        listing = await relay.tools(request)
        if isinstance(listing, Reply):
            return listing
        if mistakes := "; ".join(self._rules.mistakes(listing)):
            logger.error("no call is forwarded, since the policy does not fit the server: %s", mistakes)
            return error_reply(INTERNAL_ERROR, f"firstcause: the policy does not fit the server: {mistakes}")
        tool = self._rules.tool(str(name), listing.get(str(name), {}))
        if request.headers and (
            wrong := validate_mcp_param_headers(tool.schema, arguments or {}, request.headers)
        ):
            return error_reply(wrong.code, wrong.message)
        answers = params.get("inputResponses") is not None or params.get("requestState") is not None
        labels, list_writes = relay.labels_of(request), partial(self._rules.writes_in, listing)
        return Call(tool, arguments or {}, labels, answers, params.get("requestState"), list_writes)

    async def _hold(
        self, relay: Relay, request: Request, call: Call, arrival: Arrival, until: float
    ) -> Attempt | Answer | Reply:
        pause_s = _FIRST_PAUSE_S
        while True:
            verdict = await asyncio.to_thread(self._gate.judge, call, arrival)
            if not isinstance(verdict, Wait):
                return verdict
            if verdict.unproven and await self._settle(relay, request, call.tool, verdict.unproven, arrival):
                continue
            if (left_s := until - time.monotonic()) > 0:
                await first_of(request.abandoned, timeout=min(pause_s, left_s))
            if left_s <= 0 or request.abandoned.done():
                return verdict.answer
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _settle(
        self, relay: Relay, request: Request, tool: GuardedTool, write: Standing, arrival: Arrival
    ) -> bool:
        """Whether the write's receipt gave an answer."""
        receipt, state = tool.rules.receipt, write.call
        if receipt is None or state.tool != tool.name:
            return False
        number = state.unsettled_attempt or state.attempts
        # No two clocks are compared: the attempt began before this process saw it.
        now = time.monotonic()
        waited_s = arrival.unsettled[write.run_id] = now - self._first_seen.setdefault(
            (write.run_id, number), now
        )
        made = Call(tool, await asyncio.to_thread(self._runs.arguments, write))
        found = await self._look_up(relay, request, receipt, made, state.operation_id, number)
        if found is None or (found["data"]["outcome"] == "not_applied" and waited_s < receipt.settle_s):
            return False
        with unless_overtaken():
            await asyncio.to_thread(self._runs.store.append, write.run_id, [found], write.run.seq)
            return True
        return False

    async def _look_up(
        self,
        relay: Relay,
        request: Request,
        receipt: ProxyReceipt,
        write: Call,
        operation_id: Any,
        number: int,
    ) -> Json | None:
        """The event for what the receipt tool says, if it says anything."""
        known = write.tool.defaults | write.arguments | {"operation_id": operation_id}
        arguments = {
            name: value_at(known, value[1:]) if str(value).startswith("$") else value
            for name, value in receipt.arguments.items()
        }
        listing = await relay.tools(request)
        if MISSING in arguments.values() or isinstance(listing, Reply):
            return None
        headers = _param_headers(object_in(listing.get(receipt.tool), "inputSchema"), arguments)
        reply = await relay.ask(
            "tools/call", {"name": receipt.tool, "arguments": arguments}, request, headers
        )
        if (outcome := outcome_in(reply, receipt)) is None:
            return None
        kept = self._runs.kept(reply.result) if outcome == "applied" else {}
        return event_of_call("receipt.checked", outcome=outcome, attempt=number, actor=receipt.tool, **kept)

    async def _forward(self, relay: Relay, request: Request, attempt: Attempt) -> Reply:
        call, receipt = attempt.call, attempt.call.tool.rules.receipt
        found = None
        try:
            reply = await self._exchange(relay, request, attempt)
            if receipt and reply.signal and not reply.signal.get("not_applied"):
                # A tool may pay and then fail. A "no" means nothing this early.
                found = await self._look_up(
                    relay, request, receipt, call, attempt.operation_id, attempt.number
                )
                found = found if found and found["data"]["outcome"] == "applied" else None
        except BaseException:
            self._attempts.forget(attempt)
            raise
        await self._record(attempt, reply, found)
        if found:
            said = (reply.signal or {})["message"]
            text = f"This call took effect, as its receipt shows, though it was answered with: {said}"
            answer = Answer(None, text, attempt.run_id, is_error=bool(call.tool.output_schema))
            reply = answer.reply(call.tool, is_modern=version_in(request.params) is not None)
        if reply.result is not None and call.arguments != (request.params.get("arguments") or {}):
            return replace(
                reply, result=with_note(reply.result, approved_arguments_note(call.arguments), call.tool)
            )
        return reply

    async def _exchange(self, relay: Relay, request: Request, attempt: Attempt) -> Reply:
        attempts = self._attempts
        if attempt.call.tool.writes and attempts.is_stale(attempt):
            is_ours = False
            with suppress(Unavailable, Refused):
                is_ours = await asyncio.to_thread(attempts.is_still_ours, attempt)
            if not is_ours:
                text = "firstcause: this call has not been made, since the proxy stalled. Make it again."
                return error_reply(INTERNAL_ERROR, text, was_sent=False)
        exchange = _send(relay, request, attempt.call, attempt.operation_id)
        if not attempt.call.tool.writes:
            return await relay.reply_unless_abandoned(exchange, request)
        await first_of(exchange.reply, request.abandoned)
        if not exchange.reply.done():
            # A cancellation would only leave it unknown whether the write happened.
            attempt.is_awaited = False
            with suppress(Unavailable, Refused):
                await asyncio.to_thread(attempts.note_client_left, attempt)
            await first_of(exchange.reply, timeout=_FINISH_S)
            relay.upstream.cancel(exchange)
        return exchange.reply.result()

    async def _record(self, attempt: Attempt, reply: Reply, receipt: Json | None) -> None:
        """If the store is away, the client gets its answer all the same: withholding it invites a retry."""
        tried = asyncio.Event()

        async def until_stored() -> None:
            give_up_at = time.monotonic() + _OUTAGE_S
            try:
                while time.monotonic() < give_up_at:
                    with suppress(Unavailable):
                        return await asyncio.to_thread(self._attempts.record, attempt, reply, receipt)
                    if (
                        reply.signal
                    ):  # its client is about to hear of a failure that the log does not show yet
                        attempt.is_awaited = False
                    tried.set()
                    await asyncio.sleep(_LONGEST_PAUSE_S)
                logger.error("run %s: its outcome was not recorded, since the store is away", attempt.run_id)
            finally:
                self._attempts.forget(attempt)
                tried.set()

        task = asyncio.create_task(until_stored())
        self._unrecorded.add(task)
        task.add_done_callback(self._unrecorded.discard)
        await tried.wait()


def _send(relay: Relay, request: Request, call: Call, operation_id: str | None = None) -> Exchange:
    params = dict(request.params)
    if call.arguments != (params.get("arguments") or {}):
        params["arguments"] = call.arguments
    if operation_id:
        params["_meta"] = object_in(params, "_meta") | {OPERATION_ID: operation_id}
    return relay.upstream.request(
        "tools/call", params, request, _param_headers(call.tool.schema, call.arguments)
    )


def _param_headers(schema: Json, arguments: Json) -> dict[str, str]:
    return mcp_param_headers(x_mcp_header_map(schema), arguments)
