"""The filters that the lists of runs and of causes share."""

from datetime import UTC, datetime, timedelta
from typing import Any, get_args

from firstcause.api.web.visit import Visit
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.signals import Category
from firstcause.projections.run.views import Status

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
    "category": {category: category.replace("_", " ") for category in get_args(Category)},
    "within": {code: words for code, (words, _) in PERIODS.items()},
}


def chosen(visit: Visit, *names: str) -> dict[str, Any]:
    """The named filters and the time, as fields of a query. Exact times go before a period."""
    since, until = visit.moment("since"), visit.moment("until")
    if (period := visit.query.get("within")) and not (since or until):
        if period not in PERIODS:
            raise Refused("invalid_request", f"`within` must be one of {', '.join(PERIODS)}")
        since = datetime.now(UTC) - PERIODS[period][1]
    given = {name: visit.query.get(name) for name in names} | {"since": since, "until": until}
    return {name: value for name, value in given.items() if value}
