import os
import re

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from firstcause.eventstore.catalog import WRITER_EVENTS
from tests.support.story import calls, failed, run_started, said, started

EXAMPLES = int(os.environ.get("FIRSTCAUSE_TEST_EXAMPLES", "6"))
CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]


schemathesis.serializer.alias("application/jsonl", "text/plain")


@pytest.fixture(scope="module")
def document(shared_service):
    return shared_service.http().get("/openapi.json").json()


def test_the_document_is_valid_and_complete_enough_to_generate_a_client(document):
    schemathesis.openapi.from_dict(document).validate()
    operations = [operation for path in document["paths"].values() for operation in path.values()]
    names = [operation["operationId"] for operation in operations]
    assert len(set(names)) == len(names) and {"append", "resume", "list_events"} <= set(names)
    schemas = document["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/([^']+)", str(document))) == set(schemas)
    kinds = [
        schemas[each["$ref"].rpartition("/")[2]]
        for each in schemas["Batch"]["properties"]["events"]["items"]["anyOf"]
    ]
    assert {kind["properties"]["type"].get("const") for kind in kinds} == {*WRITER_EVENTS, None}
    assert all("type" in kind["required"] for kind in kinds)


@pytest.mark.timeout(60 * EXAMPLES)
@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode), ids=str)
def test_no_generated_request_gives_a_500_or_an_answer_outside_the_document(shared_service, document, mode):
    headers = {"Authorization": f"Bearer {shared_service.token('admin', 'generated')}"}
    store, sent = shared_service.local.acting_as("generated", "setup"), []
    for operation in (each.ok() for each in schemathesis.openapi.from_dict(document).get_all_operations()):

        @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            sent.append(case.path)
            if case.path == "/v1/tail":
                case.query = {**(case.query or {}), "follow": "false"}
            # Every second request meets a run that exists, so that it gets past the 404.
            if len(sent) % 2 and "{run_id}" in case.path:
                case.path_parameters["run_id"] = run_id = f"{mode.value}-{len(sent)}"
                named = calls(("refund", "c1", None), ("wire", "c2", None))
                store.append(run_id, [run_started(), said(), named, started(), failed()])
            case.call_and_validate(shared_service.url, headers=headers, checks=CHECKS)

        takes_input = operation.body or operation.query or operation.path_parameters
        if takes_input or mode is schemathesis.GenerationMode.POSITIVE:
            send()
    assert "/v1/runs/{run_id}/events" in sent
