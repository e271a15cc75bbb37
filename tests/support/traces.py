"""Spans from the real OpenTelemetry SDK, encoded by its own exporter's encoder."""

import base64
import json
from contextlib import contextmanager, suppress

from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from firstcause.api.importers.otlp import receive

PROTOBUF, JSON = "application/x-protobuf", "application/json"


class Tracing:
    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(
            shutdown_on_exit=False, span_limits=SpanLimits(max_span_attributes=9999)
        )
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("tests")

    @property
    def spans(self):
        return list(self.exporter.get_finished_spans())

    @property
    def run_id(self):
        return f"{self.spans[-1].context.trace_id:032x}"

    def span(self, name, attributes=None, **options):
        return self.tracer.start_as_current_span(name, attributes=attributes, **options)

    def agent(self, name="refunds", **options):
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
        return self.span(f"invoke_agent {name}", attributes, **options)

    def tool(self, call_id, name="lookup", arguments=None, result=None):
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": call_id,
            "gen_ai.tool.call.arguments": json.dumps(arguments or {}),
        }
        return self.span(name, attributes | ({"gen_ai.tool.call.result": result} if result else {}))

    @contextmanager
    def chat(self, history, answer=None):
        """Appends the answer to the history, as an agent does."""
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "openai",
            "gen_ai.request.model": "gpt-4o",
            "gen_ai.input.messages": json.dumps(history),
        }
        with self.span("chat gpt-4o", attributes) as span:
            if answer:
                span.set_attribute("gen_ai.output.messages", json.dumps([answer]))
                span.set_attribute("gen_ai.response.id", f"resp_{len(history)}")
                span.set_attributes({"gen_ai.usage.input_tokens": 10, "gen_ai.usage.output_tokens": 5})
                history.append(answer)
            yield span

    def turn(self, history, answer):
        with self.chat(history, answer):
            pass


def says(role, text):
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def calls(call_id, name="lookup", **arguments):
    part = {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}
    return {"role": "assistant", "parts": [part], "finish_reason": "tool_call"}


def returns(call_id, result):
    return {"role": "tool", "parts": [{"type": "tool_call_response", "id": call_id, "response": result}]}


def lookups(steps=2, *, then=None, size=10):
    """An agent that looks up `steps` orders, and then answers or has its last call raise `then`."""
    tracing, history = Tracing(), [says("system", "Be brief."), says("user", "Where is my order?")]
    with suppress(type(then) if then else ()), tracing.agent():
        for n in range(steps):
            tracing.turn(history, calls(f"c{n}", order=f"A{n}"))
            is_last, result = then and n == steps - 1, f"order {n}".ljust(size, ".")
            with tracing.tool(f"c{n}", arguments={"order": f"A{n}"}, result=None if is_last else result):
                if is_last:
                    raise then
            history.append(returns(f"c{n}", result))
        tracing.turn(history, says("assistant", "On its way."))
    return tracing


def in_a_request(error=None, **options):
    """An agent inside a server's span, which has no GenAI attributes and is the last to end."""
    tracing = Tracing()
    with suppress(RuntimeError), tracing.span("POST /chat", **options):
        with tracing.agent():
            tracing.turn([says("user", "Hello")], says("assistant", "Hi."))
        if error:
            raise error
    return tracing


def as_protobuf(spans):
    return encode_spans(spans).SerializeToString()


def as_export(spans):
    """OTLP/JSON, which unlike protobuf's own JSON has hex ids and numbers for enums."""
    export = MessageToDict(encode_spans(spans), use_integers_for_enums=True)
    for span in spans_in(export):
        for key in {"traceId", "spanId", "parentSpanId"} & set(span):
            span[key] = base64.b64decode(span[key]).hex()
    return export


def spans_in(export):
    return [
        span for group in export["resourceSpans"] for scope in group["scopeSpans"] for span in scope["spans"]
    ]


def send(store, spans):
    """The partial success, as the SDK's own classes read it."""
    reply = receive(store, as_protobuf(spans), PROTOBUF)
    assert (reply.status, reply.content_type) == (200, PROTOBUF)
    return ExportTraceServiceResponse.FromString(reply.body).partial_success
