"""One event in one line. It quotes the event's content, so give it a masked event."""

from collections.abc import Iterable
from typing import Any, Literal

from firstcause.eventstore import codec
from firstcause.eventstore.catalog import ERRORS, is_newer
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event
from firstcause.projections.providers.parts import split_result
from firstcause.projections.run.views import HALTS
from firstcause.projections.secrets.redaction import mask

Tone = Literal["plain", "dim", "good", "warn", "bad"]

BRIEF = 160
NO_CALL = "the run has no such call"
NEWER = "from a newer release: upgrade firstcause to read it"
_DECIDED = {"approve": "approved", "reject": "rejected", "supply": "supplied the result of"}
_DROPPED = {
    "dropped_attributes": "dropped {} of its attributes",
    "dropped_events": "dropped {} of its events",
    "cut_attributes": "cut short {}",
}
_ADMINISTERED = {
    "run.erased": "content erased",
    "run.adopted": "adopted",
    "hold.placed": "legal hold placed",
    "hold.lifted": "legal hold lifted",
    "restricted.read": "restricted fields read",
}
_ENDINGS = {
    "done": "took effect",
    "answered": "was answered by a person",
    "unsettled": "may have taken effect",
    "refused": "was refused",
}
_TONES: dict[str, Tone] = {
    **dict.fromkeys(ERRORS, "bad"),
    **dict.fromkeys(
        ("approval.requested", "run.cancelled", "run.reopened", "run.resumed", "run.erased"), "warn"
    ),
    **dict.fromkeys(("x.dropped", "run.forked", "run.superseded", "write.inherited"), "warn"),
    **dict.fromkeys(("run.completed", "decision.recorded", "receipt.checked"), "good"),
    **dict.fromkeys(("model.requested", "tool.started", "error.classified"), "dim"),
}


def tone(event: Event) -> Tone:
    return _TONES.get(event.type, "plain")


def summary(event: Event, limit: int | None = BRIEF) -> str:
    """`limit` bounds each piece of content that is quoted. With None, content is whole and as it is."""
    newer = is_newer(event.type, event.version)
    notes = ["late"] * event.late + ["erased"] * event.erased + [NEWER] * newer
    notes += ["replaced"] * (event.type == "message.added" and bool(event.facts.get("ignored")))
    notes += [NO_CALL] * bool(event.facts.get("no_call"))
    words = brief(event.data, limit) if newer else _words(event, limit)
    return f"{words} [{', '.join(notes)}]".lstrip() if notes else words


def brief(value: Any, limit: int | None = BRIEF) -> str:
    """Any content as text."""
    if value is None:
        return ""
    if isinstance(value, list) and value and all(_is_block(block) for block in value):
        value = " ".join(str(block.get("text", f"[{block['type']}]")) for block in value)
    text = value if isinstance(value, str) else codec.dumps(value).decode()
    if limit is None:
        return text
    start = " ".join(text[: limit * 20].split())
    return start if len(start) <= limit and len(text) <= limit * 20 else start[: limit - 1] + "…"


def call_words(name: str | None, arguments: Any, limit: int | None = BRIEF) -> str:
    """As in `refund(order_id="A1")`."""
    if isinstance(arguments, str) and limit is not None:
        try:
            # Parsing undoes escapes, which may have hidden a credential's shape.
            arguments = mask(codec.json_safe(codec.parse(arguments)))
        except (ValueError, Refused):
            return f"{name or 'a tool'}({brief(arguments, limit)})"
    if isinstance(arguments, dict):
        arguments = ", ".join(f"{key}={codec.dumps(value).decode()}" for key, value in arguments.items())
    return f"{name or 'a tool'}({brief(arguments, limit)})"


def arguments_of(event: Event, tool_call_id: str) -> Any:
    """The arguments of a call, from the event that named it."""
    calls = (call for call in event.data.get("tool_calls") or () if call["id"] == tool_call_id)
    return next(calls, event.data).get("arguments")


def _words(event: Event, limit: int | None) -> str:
    # What is left of an erased event is in its facts.
    data = {**event.facts, **event.data} if isinstance(event.data, dict) else {}
    tool = event.tool or f"call {event.tool_call_id}"
    by = f" by {event.actor}" if event.actor else ""

    def quote(name: str) -> str:
        return brief(data.get(name), limit)

    match event.type:
        case "run.started":
            parent = data.get("parent")
            return _joined(
                f"{data.get('mode') or 'guarded'} run"
                + (f" of {data['agent']}" if data.get("agent") else ""),
                parent and f"child of {parent['run_id']}",
                data.get("forked_from") and f"fork of {data['forked_from']}",
                event.facts.get("system")
                and not event.erased
                and f"with the system prompt: {quote('system')}",
                by=", ",
            )
        case "run.labelled":
            pairs = (f"{name}={brief(value, limit)}" for name, value in data.get("labels", {}).items())
            return _joined("labelled", brief(", ".join(pairs), limit))
        case "message.added":
            return _joined(data.get("role"), quote("content"))
        case "message.queued":
            return _joined("a message waits for its turn", quote("content"))
        case "decision.withdrawn":
            what = "the receipt" if event.facts.get("of") == "receipt" else "the approval"
            return _joined(f"{event.actor or 'someone'} withdrew {what} of {tool}", quote("reason"))
        case "decision.recorded" if event.facts.get("expired"):
            return f"{tool} was rejected, as its approval expired"
        case "run.halted" if event.facts.get("reason") in HALTS:
            return f"halted: {HALTS[event.facts['reason']]}"
        case "run.parked":
            until = f"until {brief(data['until'], None)}" if data.get("until") else ""
            return _joined(
                "its worker let go", "for a person" if event.facts.get("for_person") else until, by=" "
            )
        case "run.extended":
            return "it went on after it had ended"
        case "run.woken":
            return f"woken, as a person acted on {brief(data.get('child_id'), None)}"
        case "history.compacted":
            last = event.facts.get("from_step", 0) - 1
            replaced = "nothing" if last < 0 else f"steps 0 to {last}" if last else "step 0"
            return _joined(f"a summary replaces {replaced} for the model", quote("summary"))
        case "model.requested":
            return f"asked {_joined(event.provider, event.model, by=' ') or 'the model'}"
        case "model.responded":
            text, calls = quote("content"), _calls(event, limit)
            return _joined(f"model: {text}", calls, by=" → ") if text else f"model {calls or 'answered'}"
        case "model.failed":
            return _joined("the model call failed", _error(data, limit))
        case "approval.requested":
            return _joined(f"{tool} waits for approval", quote("reason"))
        case "decision.recorded" | "x.decision" if "decision" in data:
            verb = _DECIDED.get(quote("decision"), "decided on")
            decided = f"{event.actor or quote('actor') or 'someone'} {verb} {tool}"
            if event.type == "x.decision":  # any writer may send one, and it decides nothing
                decided = f"only reported: {decided}"
            if "edits" in event.facts:
                decided += f" with other arguments, {brief(data.get('arguments'), limit)}"
            return _joined(decided, _joined(quote("result"), quote("reason"), by=", because "))
        case "tool.started":
            named = call_words(event.tool, data["arguments"], limit) if "arguments" in data else tool
            attempt = data.get("attempt") or 1
            return f"{named} started" + (f", attempt {attempt}" if attempt > 1 else "")
        case "tool.succeeded":
            returned, most = _joined(f"{tool} returned", _result(data, limit)), event.facts.get("max_chars")
            is_cut = most and len(split_result(data.get("result"))[0]) > most
            return f"{returned} [the model is sent {most:,} characters]" if is_cut else returned
        case "tool.failed":
            return _joined(f"{tool} failed", _error(data, limit))
        case "receipt.checked":
            if data.get("sees_to_repeat"):
                return _joined(f"the repeat of {tool} was seen to{by}", quote("reason"))
            found = "took effect" if data.get("outcome") == "applied" else "did not take effect"
            return _joined(f"receipt checked{by}", f"{tool} {found}", quote("result"), quote("reason"))
        case "error.classified":
            return _joined(event.category, data.get("action"), by=" → ")
        case "error.reclassified":
            to = _joined(event.category, data.get("action"), by=" → ")
            return _joined(f"error {event.caused_by} reclassified{by} as {to}", quote("reason"))
        case "run.cancelled":
            return _joined(f"cancelled{by}", quote("reason"))
        case "run.reopened":
            return _joined(f"reopened{by}", quote("reason"))
        case "run.forked":
            return _joined(
                f"forked{by} before step {data.get('before_step')}, so the copy ends here", quote("reason")
            )
        case "run.superseded":
            return _joined(f"closed{by}, as the fork {data.get('fork_id')} took its place", quote("reason"))
        case "write.known" if "ending" in data:
            run_id, step, _ = event.facts["of"]
            made = call_words(data.get("tool"), data.get("arguments"), limit)
            return _joined(
                f"{made} {_ENDINGS.get(data['ending'])} in run {run_id}, step {step}", quote("result")
            )
        case "write.inherited" if "uses" in event.facts:
            return _joined(
                f"{tool} did not run, and inherited its result from run {event.facts['uses'][0]}",
                quote("result"),
            )
        case "inheritance.used":
            return f"its child {data.get('child_id')} met a write of an earlier run"
        case "write.repeated":
            return f"{tool} took effect twice"
        case "run.resumed":
            return f"resumed by {data.get('worker') or 'a worker'}, epoch {data.get('epoch')}"
        case "resume.refused":
            open_calls = (_joined(c.get("name"), c["tool_call_id"], by=" ") for c in data.get("calls") or ())
            return f"resume refused: no decision for {brief(', '.join(open_calls), limit)}"
        case "run.completed":
            return _joined("completed", quote("output") or quote("stop_reason"))
        case "run.failed":
            return _joined("the run failed", quote("stop_reason"), _error(data, limit))
        case "x.continued" if "run_id" in data:
            return f"goes on in run {brief(data['run_id'], None)}"
        case "x.dropped" if data.keys() & _DROPPED.keys():
            lost = (words.format(quote(name)) for name, words in _DROPPED.items() if name in data)
            return f"this span is incomplete: its sender {' and '.join(lost)}"
        case "x.mcp.not_forwarded" if "why" in data:
            called = call_words(quote("tool"), data.get("arguments"), limit)
            return _joined(f"{called} was answered as {quote('why')}", quote("see"), by=", see ")
        case "x.span" if limit and "name" in data:
            return quote("name")
        case kind if kind in _ADMINISTERED:
            return _joined(_ADMINISTERED[kind] + by, quote("reason"))
    return "" if event.data == {} else brief(event.data, limit)


def _calls(event: Event, limit: int | None) -> str:
    named: Iterable[str] = (call[1] for call in event.facts.get("calls") or ())
    if calls := event.data.get("tool_calls"):
        named = (call_words(call["name"], call.get("arguments"), limit) for call in calls)
    listed = ", ".join(named)
    return listed and "calls " + brief(listed, limit and limit * 4)


def _result(data: dict[str, Any], limit: int | None) -> str:
    """In brief, an MCP tool's result is its content."""
    result = data.get("result")
    content = result.get("content") if isinstance(result, dict) else None
    is_mcp = limit and content and isinstance(content, list) and all(map(_is_block, content))
    return brief(content if is_mcp else result, limit)


def _error(data: dict[str, Any], limit: int | None) -> str:
    error = data.get("error") or {}
    status = error.get("http_status") and f"HTTP {error['http_status']}"
    signals = (error.get(name) for name in ("code", "exception", "grpc_status", "jsonrpc_code", "sqlstate"))
    named = _joined(status, *signals, error.get("finish_reason"), by=", ")
    message = brief(error.get("message"), limit)
    return f"{message} ({brief(named, limit)})" if message and named else message or brief(named, limit)


def _is_block(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") in ("text", "image", "image_url", "document")


def _joined(*parts: Any, by: str = ": ") -> str:
    return by.join(str(part) for part in parts if part)
