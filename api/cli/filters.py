"""Filters that two commands share, under the names that the store takes."""

from typing import Annotated, TypedDict

import typer

from firstcause.api.cli.options import Since, Step, Until, text_option
from firstcause.projections.run.views import Status


class EventFilters(TypedDict):
    run_id: Annotated[str | None, text_option("--run", "Of this run.", "RUN")]
    step: Step
    tool_call_id: Annotated[str | None, text_option("--tool-call", "About this call.", "CALL")]
    request_id: Annotated[str | None, text_option("--request", "With this request id.", "ID")]
    type: Annotated[str | None, text_option("--type", "Of this type, such as tool.failed.", "TYPE")]
    tool: Annotated[str | None, text_option("--tool", "About this tool.")]
    provider: Annotated[str | None, text_option("--provider", "About this provider.")]
    model: Annotated[str | None, text_option("--model", "About this model.")]
    category: Annotated[str | None, text_option("--category", "Errors of this category.")]
    actor: Annotated[str | None, text_option("--actor", "What this person did.")]


class RunFilters(TypedDict):
    status: Annotated[Status | None, typer.Option(help="Runs with this status.")]
    agent: Annotated[str | None, text_option("--agent", "Runs of this agent.")]
    tool: Annotated[str | None, text_option("--tool", "Runs that used this tool.")]
    category: Annotated[str | None, text_option("--category", "Runs with an error of this category.")]
    parent_id: Annotated[str | None, text_option("--parent", "The children of this run.", "RUN")]
    since: Since
    until: Until
