"""The tree of causes of one run, from its events alone.

It reads the whole run, both for `why` and each time the index finds new events in a run that has errors.
"""

from collections.abc import Iterable, Sequence

from firstcause.eventstore.own_events import CauseLink
from firstcause.eventstore.stored import Event
from firstcause.projections.causes.children import StoppedChild, match_children
from firstcause.projections.causes.failures import Failure
from firstcause.projections.causes.history import ErrorHistory
from firstcause.projections.causes.links import link
from firstcause.projections.causes.planning import find_unsourced
from firstcause.projections.causes.views import Causes, ErrorRef, ExplainedError
from firstcause.projections.causes.wording import REASONS, Wording, inner_tool_of


class Tree:
    """A run's errors with their links and roots."""

    def __init__(self, events: Sequence[Event], children: Iterable[StoppedChild] = ()) -> None:
        self.history = ErrorHistory(events)
        self.failures = self.history.failures
        link(self.history)
        self.children = match_children(self.failures, children)
        for failure in self.children:
            failure.cause = failure.reason = None
        self.roots = _roots(self.failures)

    @property
    def first_cause(self) -> Failure | None:
        if self.history.stop:
            return self.roots[self.history.stop]
        return next((f for f in self.failures if f.cause is None and not f.recovered), None)


def explain(events: Sequence[Event], children: Iterable[StoppedChild] = ()) -> Causes:
    """`events` is one whole run, in order and as stored. `children` are its child runs that stopped."""
    tree = Tree(events, children)
    find_unsourced(tree.history)
    wording = Wording()
    first = tree.first_cause
    return Causes(
        run_id=events[0].run_id,
        first_cause=first.event.id if first else None,
        errors=[_explained(failure, tree, wording) for failure in tree.failures],
        origin=tree.children[first].origin if first in tree.children else None,
        newer_seqs=tree.history.newer_seqs,
    )


def as_stopped_child(events: Sequence[Event], children: Iterable[StoppedChild] = ()) -> StoppedChild | None:
    """What the parent needs to know of this run, if it stands failed or cancelled."""
    tree = Tree(events, children)
    parent = events[0].facts.get("parent") or {}
    if not (tree.history.stop and parent.get("tool_call_id")):
        return None
    root = tree.roots[tree.history.stop]
    below = tree.children.get(root)
    return StoppedChild(
        run_id=events[0].run_id,
        step=parent.get("step"),
        tool_call_id=parent["tool_call_id"],
        recorded_at=events[0].recorded_at,
        origin=below.origin if below else ErrorRef(run_id=events[0].run_id, event_id=root.event.id),
        cancelled=below.cancelled if below else root.category == "cancelled",
    )


def links_to_keep(events: Sequence[Event]) -> list[CauseLink]:
    """What `run.erased` must hold for `explain` to give the same tree without the content."""
    tree = Tree(events)
    find_unsourced(tree.history)
    return [
        CauseLink(
            seq=failure.seq,
            caused_by=failure.cause.seq if failure.cause else None,
            evidence=failure.reason,
            recovered=failure.recovered,
            planning=failure.planning,
        )
        for failure in tree.failures
        if failure.cause or failure.recovered or failure.planning
    ]


def _roots(failures: Sequence[Failure]) -> dict[Failure, Failure]:
    roots: dict[Failure, Failure] = {}
    for failure in failures:
        path = [failure]
        while path[-1] not in roots and (cause := path[-1].cause):
            path.append(cause)
        roots.update(dict.fromkeys(path, roots.get(path[-1], path[-1])))
    return roots


def _explained(failure: Failure, tree: Tree, wording: Wording) -> ExplainedError:
    event, cause, child = failure.event, failure.cause, tree.children.get(failure)
    kind, evidence = None, None
    if cause and failure.reason:
        kind, evidence = REASONS[failure.reason][0], wording.evidence(failure, cause, failure.reason)
    elif child:
        ended = "was cancelled" if child.cancelled else "failed"
        kind, evidence = "child_run", f"this call started the child run {child.run_id}, which {ended}"
    planning = failure.planning and not failure.located_by_person
    return ExplainedError(
        event_id=event.id,
        seq=event.seq,
        type=event.type,
        at=event.at,
        step=event.step,
        tool_call_id=event.tool_call_id,
        tool=event.tool,
        inner_tool=inner_tool_of(failure),
        provider=event.provider,
        role="cascade" if cause else "root",
        caused_by=cause.event.id if cause else None,
        root=tree.roots[failure].event.id,
        link=kind,
        evidence=evidence,
        recovered=failure.recovered,
        category=failure.category,
        action=failure.action,
        location="planning" if planning else failure.location,
        safe_message=failure.message,
        note=wording.note(failure) if planning else None,
        origin=child.origin if child else None,
    )
