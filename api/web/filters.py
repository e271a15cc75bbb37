"""The filters that the lists of runs and of causes share."""

from datetime import UTC, datetime, timedelta
from typing import Any, get_args

from firstcause.api.web.visit import Visit
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import checked
from firstcause.eventstore.signals import Category
from firstcause.projections.run.views import RunQuery, Status

PERIODS = {
    "1h": ("Last hour", timedelta(hours=1)),
    "24h": ("Last 24 hours", timedelta(days=1)),
    "7d": ("Last 7 days", timedelta(days=7)),
    "30d": ("Last 30 days", timedelta(days=30)),
}
# Offered beside the statuses, though each is a field of its own in a query.
STANDINGS = {"ready": "ready for a worker", "interrupted": "interrupted", "abandoned": "worker died"}
CHOICES = {
    "status": {status: status for status in get_args(Status)} | STANDINGS,
    "with_first_cause": {"1": "Has one"},
    "category": {category: category.replace("_", " ") for category in get_args(Category)},
    "within": {code: words for code, (words, _) in PERIODS.items()},
}


def typed(visit: Visit, name: str) -> str | None:
    """Spaces around a name are a slip, unless some run has the name with them."""
    value = visit.query.get(name, "")
    if value != value.strip() and name in ("agent", "tool"):
        is_a_name = visit.store.run_page(checked(RunQuery, **{name: value}), limit=1).items
        value = value if is_a_name else value.strip()
    return value or None


def chosen(visit: Visit, *names: str) -> dict[str, Any]:
    """The named filters and the time, as fields of a query."""
    since, until = visit.moment("since"), visit.moment("until")
    if period := visit.query.get("within"):
        if period not in PERIODS:
            raise Refused("invalid_request", f"`within` must be one of {', '.join(PERIODS)}")
        since, until = datetime.now(UTC) - PERIODS[period][1], None
    given = {name: typed(visit, name) for name in names} | {"since": since, "until": until}
    return {name: value for name, value in given.items() if value}


def with_one_time(visit: Visit) -> str | None:
    """For a form that has both a period and exact times: this page with just the one that was chosen last."""
    query = visit.query
    if not (query.get("within") and (query.get("since") or query.get("until"))):
        return None
    if query.get("within") == query.get("was_within"):
        return visit.here(within=None, was_within=None)
    return visit.here(since=None, until=None, was_within=None)
