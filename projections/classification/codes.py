"""Business codes. They are compared without case, punctuation, or a last word "Error" or "Exception"."""

import re

from firstcause.projections.classification import kinds as k


def plain(code: str) -> str:
    name = code.rpartition("#")[2]  # AWS's JSON protocols put a namespace first
    return re.sub(r"(?<=.)(?:exception|error)$|(?<=.{6})fault$", "", re.sub(r"[^a-z0-9]", "", name.lower()))


def _codes(*vendors: dict[k.Kind, str]) -> dict[str, k.Kind]:
    found: dict[str, k.Kind] = {}
    for vendor in vendors:
        for code, kind in k.table(vendor).items():
            if found.setdefault(plain(code), kind) != kind:
                raise ValueError(f"{code} has two meanings")
    return found


# The codes that a tool of the user's own reports.
OWN = {
    "timeout": k.INTERRUPTED,
    "bad_argument": k.BAD_INPUT,
    "denied": k.DENIED,
    "write_unknown": k.UNCERTAIN,
    "missing_evidence": k.NO_EVIDENCE,
    "model_format": k.MALFORMED,
    "cancelled": k.CANCELLED,
}

# Codes that services put on many different failures: a status says more.
BROAD = _codes(
    {
        k.BAD_INPUT: """invalid_request_error bad_request invalid_argument validation_error invalid
            invalid_input""",
        k.SERVER_ERROR: """api_error server_error internal_error internal_server_error backendError
            provider_error upstream_error service_error internal_failure unavailable service_unavailable""",
        k.THROTTLED: "rate_limit_error rate_limit_exceeded rate_limited too_many_requests",
        k.EXHAUSTED: "resource_exhausted",
        k.DENIED: "forbidden permission_error permission_denied",
        k.NOT_FOUND: "not_found_error",
        k.CONFLICT: "conflict_error",
        k.INTERRUPTED: "timeout_error timed_out request_timeout",
    }
)

_OPENAI_AND_AZURE = {
    k.QUOTA: """insufficient_quota credit_balance_exhausted billing_hard_limit_reached billing_not_active
        organization_usage_limit_exceeded organization_spend_limit_exceeded project_spend_limit_exceeded
        usage_limit_reached usage_not_included quota_exceeded""",
    k.THROTTLED: "slow_down tokens_exceeded_per_minute NoCapacity",
    k.SERVER_ERROR: "server_is_overloaded engine_overloaded",
    k.TURNED_AWAY: "resource_unavailable",
    k.INTERRUPTED: "vector_store_timeout",
    k.TOO_LONG: """context_length_exceeded context_window_exceeded string_above_max_length
        tokens_limit_reached""",
    k.FILTERED: """content_policy_violation content_filter moderation_blocked image_content_policy_violation
        bio_policy cyber_policy misalignment_policy_violation ResponsibleAIPolicyViolation""",
    k.DENIED: """invalid_api_key invalid_organization invalid_project mismatched_organization no_organization
        ip_not_authorized account_deactivated access_terminated organization_deactivated
        insufficient_permissions unsupported_country_region_territory AuthenticationTypeDisabled
        AuthorizationFailed InvalidAuthenticationToken""",
    k.BAD_INPUT: """invalid_prompt invalid_image invalid_image_format invalid_base64_image invalid_image_url
        image_too_large image_too_small image_parse_error invalid_image_mode image_file_too_large
        empty_image_file unsupported_image_media_type failed_to_download_image image_file_not_found
        invalid_value invalid_type unsupported_parameter unsupported_value unknown_parameter
        missing_required_parameter invalid_json_schema invalid_function_parameters invalid_encrypted_content
        previous_response_not_found""",
    k.MISCONFIGURED: """model_not_found DeploymentNotFound OperationNotSupported data_residency_mismatch
        model_deprecated unknown_model""",
}
_ANTHROPIC = {
    k.DENIED: "authentication_error",
    k.QUOTA: "billing_error enforced_spend_limit_reached",
    k.TOO_LONG: "request_too_large",
    k.SERVER_ERROR: "overloaded_error",
    k.CONFLICT: "memory_precondition_failed_error memory_path_conflict_error",
}
_GATEWAYS = {  # OpenRouter, Groq, Phaseo, LiteLLM, Together, DeepSeek, llama.cpp
    k.THROTTLED: "openrouter_in_flight_budget concurrency_limit_exceeded",
    k.TURNED_AWAY: "capacity_exceeded service_tier_capacity_exceeded model_not_ready model_loading",
    k.SERVER_ERROR: "provider_overloaded provider_unavailable bad_gateway",
    k.INTERRUPTED: "gateway_timeout provider_timeout upstream_timeout connection_error network_error",
    k.QUOTA: """payment_required insufficient_credits insufficient_balance token_limit_exceeded
        budget_exceeded blocked_api_access phaseo_free_model_limit_exceeded credit_limit
        key_limit_exceeded""",
    k.TOO_LONG: "string_too_long payload_too_large exceed_context_size_error prompt_too_long",
    k.CUT_SHORT: "max_tokens_exceeded",
    k.MALFORMED: "tool_use_failed json_validate_failed output_parse_failed",
    k.FILTERED: "refusal guardrail_blocked data_inspection_failed",
    k.MISCONFIGURED: "model_decommissioned model_not_available unsupported_model_or_endpoint",
    k.CANCELLED: """context.Canceled context.DeadlineExceeded canceled request_cancelled run_cancelled
        AbortError""",
}
_GOOGLE = {  # the `reason` of an error; its `status` is a gRPC name
    k.THROTTLED: """userRateLimitExceeded sharingRateLimitExceeded concurrentLimitExceeded
        servingLimitExceeded""",
    k.QUOTA: """dailyLimitExceeded storageQuotaExceeded teamDriveFileLimitExceeded
        activeItemCreationLimitExceeded numChildrenInNonRootLimitExceeded BILLING_DISABLED billingNotEnabled
        RESOURCE_QUOTA_EXCEEDED""",
    k.DENIED: """authError insufficientFilePermissions appNotAuthorizedToFile domainPolicy API_KEY_INVALID
        API_KEY_SERVICE_BLOCKED ACCESS_TOKEN_EXPIRED ACCESS_TOKEN_SCOPE_INSUFFICIENT IAM_PERMISSION_DENIED
        keyInvalid CREDENTIALS_MISSING CONSUMER_SUSPENDED USER_PROJECT_DENIED forbiddenForNonOrganizer""",
    k.MISCONFIGURED: "SERVICE_DISABLED accessNotConfigured",
    k.BAD_INPUT: "invalidQuery invalidSharingRequest required parseError fileNotDownloadable timeRangeEmpty",
    k.CONFLICT: "duplicate conditionNotMet fullSyncRequired",
}
_AWS = {
    k.THROTTLED: """Throttling Throttled RequestThrottled ProvisionedThroughputExceeded RequestLimitExceeded
        BandwidthLimitExceeded EC2Throttled KmsThrottled""",
    k.CONTENDED: """ConditionalRequestConflict TransactionConflict OperationAborted ConcurrentModification
        ReplicatedWriteConflict""",
    k.IN_PROGRESS: "TransactionInProgress PriorRequestNotComplete",
    k.TURNED_AWAY: "InsufficientInstanceCapacity ResourceNotReady",
    k.SERVER_ERROR: "ModelErrorException ModelStreamErrorException IDPCommunicationError",
    k.INTERRUPTED: "ModelTimeout",
    k.QUOTA: "ServiceQuotaExceeded ItemCollectionSizeLimitExceeded TooManyBuckets CodeStorageExceeded",
    k.CONFLICT: """ConditionalCheckFailed TransactionCanceled PreconditionFailed BucketNotEmpty ResourceInUse
        BucketAlreadyOwnedByYou ResourceConflict DuplicateItem InvalidObjectState""",
    k.WRONG_STATE: "IdempotentParameterMismatch",
    k.DENIED: """AccessDenied ExpiredToken InvalidToken InvalidAccessKeyId InvalidClientTokenId NotAuthorized
        UnrecognizedClient SignatureDoesNotMatch InvalidSignature IncompleteSignature
        MissingAuthenticationToken AuthFailure UnauthorizedOperation OptInRequired AllAccessDisabled
        AccountProblem TokenRefreshRequired InvalidIdentityToken InvalidSecurity""",
    k.MISCONFIGURED: "RequestTimeTooSkewed RequestExpired PermanentRedirect AuthorizationHeaderMalformed",
    k.NOT_FOUND: "QueueDoesNotExist AWS.SimpleQueueService.NonExistentQueue",
    k.BAD_INPUT: "EntityTooLarge EntityTooSmall KeyTooLong BadDigest SerializationException",
    k.DECLINED: "MessageRejected",
}
_STRIPE = {
    k.DECLINED: """card_declined card_error expired_card incorrect_cvc incorrect_number incorrect_zip
        incorrect_address insufficient_funds balance_insufficient card_decline_rate_limit_exceeded
        account_closed authentication_required bank_account_declined bank_account_restricted
        bank_account_unusable do_not_honor bank_account_unverified debit_not_authorized fraudulent lost_card
        stolen_card generic_decline payment_method_provider_decline payment_intent_authentication_failure
        payment_intent_action_required payment_intent_payment_attempt_failed
        setup_intent_authentication_failure payouts_not_allowed transfers_not_allowed
        charge_exceeds_source_limit card_velocity_exceeded declined""",
    k.CONTENDED: "lock_timeout",
    k.IN_PROGRESS: "idempotency_key_in_use",
    k.WRONG_STATE: """idempotency_error charge_already_captured charge_already_refunded charge_disputed
        charge_expired_for_capture payment_intent_unexpected_state setup_intent_unexpected_state
        invoice_not_editable refund_disputed_payment""",
    k.DENIED: "api_key_expired platform_api_key_expired secret_key_required account_invalid",
    k.MISCONFIGURED: "livemode_mismatch testmode_charges_only tls_version_unsupported",
    k.NOT_FOUND: "resource_missing",
    k.BAD_INPUT: """amount_too_large amount_too_small parameter_missing parameter_unknown parameters_exclusive
        email_invalid url_invalid coupon_expired token_already_used""",
    k.INTERRUPTED: "api_connection_error payment_method_provider_timeout",
}
_SLACK_GITHUB_OAUTH = {
    k.THROTTLED: "secondary_rate_limit abuse_detected",
    k.SERVER_ERROR: "fatal_error temporarily_unavailable",
    k.TURNED_AWAY: "team_added_to_org org_login_required",
    k.DENIED: """not_authed invalid_auth account_inactive token_expired token_revoked no_permission
        missing_scope not_allowed_token_type accesslimited ekm_access_denied enterprise_is_restricted
        not_in_channel two_factor_setup_required team_access_not_granted restricted_action user_is_restricted
        posting_to_general_channel_denied cant_delete_message cant_update_message bad_credentials
        insufficient_scope insufficient_scopes invalid_grant invalid_client invalid_scope unauthorized_client
        unauthorized login_required consent_required""",
    k.BAD_INPUT: """invalid_arguments msg_too_long no_text too_many_attachments missing_post_type
        missing_field unprocessable unprocessable_entity""",
    k.CONFLICT: "name_taken is_archived edit_window_closed",
    k.MISCONFIGURED: "deprecated_endpoint method_deprecated unknown_method",
    k.QUOTA: "message_limit_exceeded",
}
# ENETUNREACH and its like can also end a connection that has carried the request.
_ERRNO = {
    k.UNSENT: "ECONNREFUSED ENOTFOUND EAI_AGAIN EAI_NONAME EADDRNOTAVAIL UND_ERR_CONNECT_TIMEOUT",
    k.INTERRUPTED: """ETIMEDOUT ESOCKETTIMEDOUT ECONNRESET ECONNABORTED EPIPE ENETDOWN ENETUNREACH ENETRESET
        EHOSTDOWN EHOSTUNREACH ENOTCONN EINTR UND_ERR_SOCKET UND_ERR_HEADERS_TIMEOUT UND_ERR_BODY_TIMEOUT""",
    k.DENIED: "EACCES EPERM SQLITE_AUTH SQLITE_PERM",
    k.NOT_FOUND: "ENOENT ESRCH ENODEV",
    k.CONFLICT: "EEXIST ENOTEMPTY",
    k.BAD_INPUT: "EISDIR ENOTDIR ENAMETOOLONG ELOOP E2BIG SQLITE_TOOBIG SQLITE_MISMATCH SQLITE_RANGE",
    k.RAN_OUT: "ENOSPC EDQUOT ENOMEM EFBIG SQLITE_FULL SQLITE_NOMEM",
    k.SERVER_ERROR: "EAGAIN EBUSY EMFILE ENFILE ENOBUFS",
    k.CONTENDED: "SQLITE_BUSY SQLITE_BUSY_SNAPSHOT SQLITE_LOCKED",
    k.CORRUPT: "EIO SQLITE_CORRUPT SQLITE_IOERR SQLITE_NOTADB",
    k.MISCONFIGURED: """EROFS EADDRINUSE SQLITE_READONLY SQLITE_CANTOPEN CERT_HAS_EXPIRED
        DEPTH_ZERO_SELF_SIGNED_CERT UNABLE_TO_VERIFY_LEAF_SIGNATURE ERR_TLS_CERT_ALTNAME_INVALID""",
    k.CANCELLED: "ECANCELED SQLITE_INTERRUPT",
}

SPECIFIC = _codes(
    _OPENAI_AND_AZURE, _ANTHROPIC, _GATEWAYS, _GOOGLE, _AWS, _STRIPE, _SLACK_GITHUB_OAUTH, _ERRNO
)

# Where one provider means something else by a code.
OF_PROVIDER = {
    "scaleway": _codes({k.THROTTLED: "insufficient_quota"}),
    "stripe": _codes({k.DECLINED: "processing_error"}),
    "aws": _codes({k.THROTTLED: "LimitExceededException"}),
    "github": _codes({k.NOT_FOUND: "missing"}),
}

# How vendors name the codes that no list holds. The first match wins.
_FAMILIES = (
    (
        r"^partial(?:ly)?(?:fail|success|applied|complete)|(?:outcome|result)unknown|unknownoutcome",
        k.UNCERTAIN,
    ),
    (
        r"ratelimit|rateexceeded|throttl|slowdown|toomanyrequests|connectionlimit|per(?:second|minute)",
        k.THROTTLED,
    ),
    (r"concurren(?:t(?:update|modif|access)|cyconflict)", k.CONTENDED),
    (r"concurren|throughputexceeded", k.THROTTLED),
    (r"context(?:length|window|size)|(?:prompt|input|context)too(?:long|large)|tokensperrequest", k.TOO_LONG),
    (r"content(?:filter|policy|blocked)|moderation|safety|guardrail|jailbreak", k.FILTERED),
    (r"(?:notfound|doesnotexist)$|^nosuch|^nonexistent", k.NOT_FOUND),
    (r"alreadyexists?$|^already|^duplicate|^sqliteconstraint|inuse$|conflict$", k.CONFLICT),
    (
        r"accessdenied|^restrictedaction|(?:permission|scope|privilege)s?(?:denied|required"
        r"|missing)?$|forbidden"
        r"|(?:un|not)(?:authori[sz]ed|authenticated|permitted|allowed$)|auth(?:orization"
        r"|entication)?(?:failed|required)?$"
        r"|^notan?(?:admin|owner|member)|apikey|credentials?$",
        k.DENIED,
    ),
    (
        r"^(?!invalid|missing).*(?:quota|budget|spend|usagelimit|billing|credits"
        r"|insufficientbalance|arrear|planlimit)",
        k.QUOTA,
    ),
    (r"(?<!size)(?<!length)limits?(?:exceeded|reached)$", k.QUOTA),
    (r"overloaded|notready|beingcreated|^(?:conversation|resource|thread)locked|busy$", k.TURNED_AWAY),
    (r"(?:paused|suspended|disabled|deactivated)$|^paid", k.DECLINED),
    (r"inprogress$", k.IN_PROGRESS),
    (
        r"^(?:invalid|malformed|missing|unsupported|cant|cannot|toomany)"
        r"(?!.*(?:response|output|result|reply|state|receipt|ack|confirm|verify|reach|connect"
        r"|redirect|retries))"
        r"|^parameterinvalid|too(?:long|short|large|small|far)$|inpast$",
        k.BAD_INPUT,
    ),
)
# Slack answers 200 with one of hundreds of codes. All but its own faults say why it refused the call.
_SLACK_REFUSAL = (
    r"^(?!.*(?:fail|timeout|unknown|partial|unavailable|unable))(?:not?|bad|expired"
    r"|user|file|message|channel|team)"
)


def family_of(plain_code: str, provider: str) -> k.Kind | None:
    rows = (*_FAMILIES, (_SLACK_REFUSAL, k.BAD_INPUT)) if provider == "slack" else _FAMILIES
    return next((kind for pattern, kind in rows if re.search(pattern, plain_code)), None)
