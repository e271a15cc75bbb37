"""Ways in which a provider's reply ends, for the plain loop and for each framework."""

from tests.support.providers import Turn

CENTS = '{"cents": 5}'
COMPACTION = {"type": "compaction", "content": "The user wants to pay.", "encrypted_content": "c2VhbGVk"}
APPROVAL = {"type": "mcp_approval_request", "id": "a", "name": "pay", "server_label": "s", "arguments": "{}"}
PATCH = {
    "type": "apply_patch_call",
    "id": "p",
    "call_id": "c9",
    "status": "completed",
    "operation": {"type": "delete_file", "path": "a"},
}
HALF_A_CALL = {
    "type": "function_call",
    "id": "fc_1",
    "call_id": "c1",
    "name": "pay",
    "arguments": CENTS,
    "status": "incomplete",
}
UPSTREAM_ERROR = {"error": {"code": 502, "message": "The provider failed."}}

# The API, the reply, the name that its failure must have, and the failure's category.
UNFINISHED = {
    "cut_text": ("openai", Turn("I will", finish="length"), "length", "output"),
    "cut_call": ("openai", Turn("I will", CENTS, finish="length"), "length", "output"),
    "filtered": ("openai", Turn("I will", finish="content_filter"), "content_filter", "content_policy"),
    "mistral": ("openai", Turn("I will", CENTS, finish="model_length"), "model_length", "context_length"),
    "never_seen": ("openai", Turn("I will", CENTS, finish="gave_up"), "gave_up", "unknown"),
    "gateway": (
        "openai",
        Turn("I will", CENTS, finish="error", fields=UPSTREAM_ERROR),
        "error",
        "unavailable",
    ),
    "cut_response": (
        "openai-responses",
        Turn("I will", CENTS, finish="max_messages"),
        "max_messages",
        "output",
    ),
    "filtered_response": (
        "openai-responses",
        Turn("I will", finish="content_filter"),
        "content_filter",
        "content_policy",
    ),
    "cut_message": ("anthropic", Turn("I will", finish="max_tokens"), "max_tokens", "output"),
    "refusal": ("anthropic", Turn("I will", CENTS, finish="refusal"), "refusal", "content_policy"),
    "timeout": ("anthropic", Turn("I will", CENTS, finish="server_timeout"), "server_timeout", "network"),
}
# These have a finish reason that is good, or that says too little.
DISGUISED = {
    "error_in_a_choice": ("openai", Turn("I will", CENTS, fields=UPSTREAM_ERROR), "502", "unavailable"),
    "native_reason": (
        "openai",
        Turn(
            "I will", fields={"provider_specific_fields": {"native_finish_reason": "MALFORMED_FUNCTION_CALL"}}
        ),
        "malformed_function_call",
        "output",
    ),
    "unmapped_reason": (
        "openai",
        Turn("I will", CENTS, fields={"provider_specific_fields": {"native_finish_reason": "gave_up"}}),
        "gave_up",
        "unknown",
    ),
    "lost_call": ("openai", Turn("I will", finish="tool_calls"), "malformed_function_call", "output"),
    "failed_response": (
        "openai-responses",
        Turn(
            "I will",
            CENTS,
            finish="failed",
            fields={"error": {"code": "rate_limit_exceeded", "message": "No."}},
        ),
        "rate_limit_exceeded",
        "rate_limit",
    ),
    "half_a_call": ("openai-responses", Turn("I will", items=[HALF_A_CALL]), "incomplete", "output"),
    "approval": (
        "openai-responses",
        Turn("I will", CENTS, items=[APPROVAL]),
        APPROVAL["type"],
        "configuration",
    ),
    "patch": ("openai-responses", Turn("I will", items=[PATCH]), PATCH["type"], "configuration"),
}


def assert_failed_by(store, name, category):
    failure = next(store.events("r", type="model.failed"))
    assert name in str(failure.data["error"]).lower()
    assert (failure.category, store.state("r").status) == (category, "failed")
    assert not any(store.events("r", type="model.responded"))
