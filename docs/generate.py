"""`make docs`: writes the generated parts of docs/reference from declarations, docstrings and help texts.

A marker names a function of `PARTS`. Of a docstring or a help text, a page gets the first sentence.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any, get_args

import typer
from pydantic import BaseModel

from docs import markers
from docs.markers import bullets, table
from firstcause import Classification, Policy, Refused, Run, Signal, Store, Tool, Worker, classify
from firstcause.__main__ import _OF_INTEGRATIONS
from firstcause.api.cli.app import _app_for
from firstcause.api.http import limits as http_limits
from firstcause.api.http.app import ROUTERS
from firstcause.api.http.metrics import Metrics
from firstcause.api.operations import operations_of
from firstcause.api.roles import GRANTS, IN_WORDS, ROLES
from firstcause.eventstore import codec
from firstcause.eventstore.catalog import OWN_EVENTS, WRITER_EVENTS
from firstcause.eventstore.errors import RefusalCode
from firstcause.eventstore.events import MAX_NAME_LENGTH, ToolSpec
from firstcause.eventstore.queries import MAX_PAGE, EventQuery
from firstcause.eventstore.records import MAX_SEQ
from firstcause.eventstore.signals import Category
from firstcause.projections.run.views import Backlog, RunQuery

PAGES = sorted(Path(__file__).with_name("reference").glob("*.md"))
PARTS: dict[str, Callable[[], str]] = {}

# The methods that others are built on: pages of results, and the leases that a `Run` keeps by itself.
_LOW_LEVEL = {
    *("event_page", "run_page", "search_page", "feed_page", "cause_groups", "cause_run_page"),
    *("cause_buckets", "usage_rows", "verify_steps", "export_lines", "fork_run", "erasure"),
    *("place_hold", "lift_hold", "observe", "digest_key"),
    *(each.name for each in operations_of(Store) if each.subject == "leases"),
}
# One signal of each category. The page shows what `classify` makes of it.
_EXAMPLES: dict[Category, dict[str, Any]] = {
    "network": {"code": "timeout"},
    "rate_limit": {"http_status": 429},
    "unavailable": {"http_status": 500},
    "conflict": {"http_status": 409},
    "quota": {"code": "insufficient_quota"},
    "input": {"code": "bad_argument"},
    "context_length": {"code": "context_length_exceeded"},
    "permission": {"code": "denied"},
    "uncertain_result": {"code": "write_unknown"},
    "data": {"code": "missing_evidence"},
    "output": {"code": "model_format"},
    "content_policy": {"finish_reason": "content_filter"},
    "declined": {"code": "card_declined"},
    "configuration": {"exception": "ssl.SSLCertVerificationError"},
    "cancelled": {"code": "cancelled"},
    "unknown": {"exception": "builtins.RuntimeError"},
}


def part(write: Callable[[], str]) -> Callable[[], str]:
    PARTS[write.__name__] = write
    return write


def first_sentence(text: str | None) -> str:
    return re.split(r"(?<=\.) ", " ".join((text or "").split()))[0]


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _entries(owner: type) -> dict[str, str]:
    """The lines of its docstring that read `name: meaning`."""
    return dict(re.findall(r"^(\w+): (.+)$", inspect.cleandoc(owner.__doc__ or ""), re.MULTILINE))


def _methods(owner: type, left_out: Container[str] = ()) -> str:
    rows = []
    for name, method in vars(owner).items():
        if inspect.isfunction(method) and not name.startswith("_") and name not in left_out:
            _, *given = inspect.signature(method).parameters.values()
            rows.append([f"`{name}({', '.join(map(_parameter, given))})`", first_sentence(method.__doc__)])
    return table(["Method", "Meaning"], rows)


def _parameter(given: inspect.Parameter) -> str:
    stars = {given.VAR_POSITIONAL: "*", given.VAR_KEYWORD: "**"}.get(given.kind, "")
    return stars + given.name + "=" * (given.kind is given.KEYWORD_ONLY or given.default is not given.empty)


def _signature(kind: type) -> str:
    signature = inspect.signature(kind)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return f"`{kind.__name__}{inspect.Signature(bare)}`"


def _fields(model: type[BaseModel]) -> str:
    return _quoted(field.alias or name for name, field in model.model_fields.items())


@part
def store_methods() -> str:
    return _methods(Store, _LOW_LEVEL)


@part
def run_methods() -> str:
    return _methods(Run)


@part
def tool() -> str:
    return _signature(Tool)


@part
def worker() -> str:
    return _signature(Worker)


@part
def event_types() -> str:
    rows = (
        [
            f"`{name}`" + " (intent)" * model.is_intent,
            first_sentence(model.__doc__),
            _fields(model.model_fields["data"].annotation),
        ]
        for name, model in WRITER_EVENTS.items()
    )
    return table(["Type", "Meaning", "`data`"], rows)


@part
def tool_fields() -> str:
    return f"Each of a run's `tools` is declared like a [`Tool`](python.md#tools), with {_fields(ToolSpec)}."


@part
def own_event_types() -> str:
    return table(
        ["Type", "Meaning"],
        ([f"`{name}`", first_sentence(each.__doc__)] for name, each in OWN_EVENTS.items()),
    )


@part
def refusals() -> str:
    meanings = _entries(Refused)
    return table(["Code", "Meaning"], ([f"`{code}`", meanings[code]] for code in get_args(RefusalCode)))


@part
def filters() -> str:
    return bullets(
        [f"`store.events` takes {_fields(EventQuery)}.", f"`store.runs` takes {_fields(RunQuery)}."]
    )


@part
def commands() -> str:
    groups = defaultdict(list)
    for name, listed in typer.main.get_command(_app_for("", _OF_INTEGRATIONS)).commands.items():
        for second, command in getattr(listed, "commands", {"": listed}).items():
            arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
            usage = " ".join(filter(None, [name, second, *arguments]))
            groups[listed.rich_help_panel].append(f"`{usage}`: {first_sentence(command.help)}")
    return "\n\n".join(f"### {heading}\n\n{bullets(items)}" for heading, items in groups.items())


@part
def roles() -> str:
    rows = (
        [f"`{permission}`: {words}", *("yes" * (permission in GRANTS[role]) for role in ROLES)]
        for permission, words in IN_WORDS.items()
    )
    return table(["Permission", *(f"`{role}`" for role in ROLES)], rows)


@part
def routes() -> str:
    needs = {each.route_name: each.permission for each in operations_of(Store)}
    # These routes are no operations of the store. The health check takes no token.
    needs |= {"import_run": "write", "export_traces": "write", "check_health": None}
    paths = defaultdict(list)
    for route in (route for router in ROUTERS for route in router.routes):
        paths[needs.get(route.name, "read"), *route.methods].append(
            route.path.replace("/v1/runs/{run_id}/", "…/")
        )
    rows = (
        [f"`{permission}`", verb, _quoted(sorted(paths[permission, verb]))]
        for permission in IN_WORDS
        for verb in ("GET", "POST")
        if (permission, verb) in paths
    )
    return table(["Permission", "Method", "Paths"], rows)


@part
def metrics() -> str:
    text = Metrics().text_for("", Backlog(ready_runs=0, oldest_ready_s=0, waiting_decisions=0)).decode()
    return bullets(f"`{name}`: {meaning}" for name, meaning in re.findall(r"# HELP (\w+) (.+)", text))


@part
def signal_fields() -> str:
    return f"The fields of a signal are all optional: {_fields(Signal)}."


@part
def classification_fields() -> str:
    return f"A classification has {_fields(Classification)}."


@part
def categories() -> str:
    rows = []
    for category in get_args(Category):
        found = classify(_EXAMPLES[category])
        if found.category != category:
            raise ValueError(f"the example of {category} is classified as {found.category}")
        [(field, value)] = _EXAMPLES[category].items()
        rows.append([f"`{category}`", f"`{field}={value}`", f"`{found.action}`"])
    return table(["Category", "Example", "Action for a read"], rows)


@part
def policy() -> str:
    meanings = _entries(Policy)
    rows = (
        [f"`{name}`", f"{field.default:g}" if field.default else "", meanings[name]]
        for name, field in Policy.model_fields.items()
    )
    return table(["Setting", "Default", "Meaning"], rows)


@part
def limits() -> str:
    return bullets(
        [
            f"An event's `data` holds {codec.MAX_EVENT_BYTES >> 20} MiB of JSON, with "
            f"{codec.MAX_CONTAINERS:,} arrays and objects, nested {codec.MAX_DEPTH} deep.",
            f"An id or a name has up to {MAX_NAME_LENGTH} characters, and no NUL.",
            f"A run holds {MAX_SEQ:,} events, and a page {MAX_PAGE:,} items.",
            f"An HTTP request holds {http_limits.MAX_BATCH:,} events and {http_limits.MAX_BODY_BYTES >> 20} "
            f"MiB (`serve --max-body-mib`), or a seal of {http_limits.MAX_PROOF_BYTES >> 20} MiB.",
        ]
    )


def current(page: Path) -> str:
    return markers.filled(page.read_text(encoding="utf-8"), lambda name: PARTS[name]())


if __name__ == "__main__":
    for each in PAGES:
        each.write_text(current(each), encoding="utf-8")
