"""The statuses of HTTP, gRPC, JSON-RPC and SQL, and the reasons why a model stops."""

from firstcause.projections.classification import kinds as k

# Any other status is read by its first digit. A gateway's 5xx says nothing of what the service behind it did.
HTTP = k.table(
    {
        k.BAD_INPUT: "4",
        k.DENIED: "401 403 407 511",
        k.QUOTA: "402",
        k.NOT_FOUND: "404 410",
        k.INTERRUPTED: "408 444 460 504 522 524 598 599",
        k.CONFLICT: "409 412",
        k.TOO_LONG: "413",
        k.THROTTLED: "420 429",
        k.TURNED_AWAY: "421 425 498",
        k.CONTENDED: "423",
        k.MISCONFIGURED: "426 495 496 497 501 505 506 510 526",
        k.DECLINED: "451",
        k.CANCELLED: "499",
        k.SERVER_ERROR: "424 5",
        k.RAN_OUT: "507",
        k.BROKEN: "3 508",
    }
)

GRPC_NAMES = (
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
)
# The client itself reports RESOURCE_EXHAUSTED for an answer that is too large, after the work is done.
GRPC = k.table(
    {
        k.CANCELLED: "CANCELLED",
        k.SERVER_ERROR: "UNKNOWN INTERNAL UNAVAILABLE",
        k.BAD_INPUT: "INVALID_ARGUMENT OUT_OF_RANGE",
        k.INTERRUPTED: "DEADLINE_EXCEEDED",
        k.NOT_FOUND: "NOT_FOUND",
        k.CONFLICT: "ALREADY_EXISTS",
        k.DENIED: "PERMISSION_DENIED UNAUTHENTICATED",
        k.EXHAUSTED: "RESOURCE_EXHAUSTED",
        k.WRONG_STATE: "FAILED_PRECONDITION",
        k.CONTENDED: "ABORTED",
        k.MISCONFIGURED: "UNIMPLEMENTED",
        k.CORRUPT: "DATA_LOSS",
    }
)

# JSON-RPC's own codes, and MCP's in the range that it leaves to servers.
# From a POSIX shell, SIGINT or a time limit (`timeout`, or SIGTERM). Any other is the program's own.
EXIT_CODES = k.table({k.INTERRUPTED: "124 143", k.DENIED: "126", k.MISCONFIGURED: "127", k.CANCELLED: "130"})
JSONRPC = k.table(
    {
        k.BAD_INPUT: "-32700 -32600 -32601 -32602",
        k.SERVER_ERROR: "-32603",
        k.INTERRUPTED: "-32000 -32001",
        k.NOT_FOUND: "-32002",
        k.MISCONFIGURED: "-32020 -32021 -32022",
        k.DENIED: "-32042",
        k.CANCELLED: "-32800",
    }
)

# A whole SQLSTATE, else its class. A statement that the server reports as failed was rolled back.
SQLSTATE = k.table(
    {
        k.NOT_FOUND: "02 P0002",
        k.INTERRUPTED: "08 57014 57P05 25P03 25P04 HYT00 HYT01",
        k.UNSENT: "08001",
        k.TURNED_AWAY: "08004 53300 57P03",
        k.UNCERTAIN: "08007 40003",
        k.BAD_INPUT: "07 0A 20 21 22 23 26 34 3F 42 44 54 P0003",
        k.CONFLICT: "23505 23P01 40002 2B 27 42P04 42P06 42P07 42701 42710 42723",
        k.WRONG_STATE: "0B 24 25 2D 3B 55",
        k.DENIED: "0L 0P 28 42501",
        k.MISCONFIGURED: "25006 3D F0",
        k.CONTENDED: "40 55P03 55006 72",
        k.QUOTA: "53100 53400",
        k.SERVER_ERROR: "53 57 58 HV",
        k.DECLINED: "09 P0",
        k.CORRUPT: "XX",
        k.CORRUPT._replace(not_applied=True): "XX001 XX002",
        k.BROKEN: "08P01 57P04 2F 38 39",
    }
)

# Of OpenAI, Anthropic, Gemini (finish and block reasons), Bedrock, Mistral, Cohere, DeepSeek, vLLM and Z.ai.
# `unsupported_item` is the recorder's word for a reply that asks for what no tool can do.
FINISH_REASONS = k.table(
    {
        k.CUT_SHORT: """length max_tokens max_output_tokens max_messages reasoning_deadline_exceeded
            continuation incomplete""",
        k.TOO_LONG: "model_length model_context_window_exceeded error_limit",
        k.WITHHELD: """content_filter content_filtered refusal guardrail_intervened safety recitation language
            blocklist prohibited_content spii image_safety image_prohibited_content image_recitation
            model_armor jailbreak escalation pup_limited_disabled error_toxic sensitive""",
        k.BAD_OUTPUT: """malformed_function_call malformed_tool_use malformed_model_output malformed_response
            unexpected_tool_call too_many_tool_calls schema_enforcement_failed no_image repetition""",
        k.BAD_INPUT: "missing_thought_signature",
        k.SERVER_ERROR: "error failed insufficient_system_resource",
        k.INTERRUPTED: "timeout server_timeout network_error steered",
        k.BROKEN: "queued in_progress pause_turn compaction unsupported_item",
        k.UNKNOWN: "other image_other",
        k.CANCELLED: "cancelled abort user_cancel",
    }
)
