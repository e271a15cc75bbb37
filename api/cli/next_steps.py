"""What a run needs now, with the command to type where a person must act."""

from firstcause.api import narration
from firstcause.api.cli.context import Cli
from firstcause.api.cli.output import Span, clock_time
from firstcause.api.store import Store
from firstcause.eventstore.queries import EventQuery
from firstcause.projections.causes.views import Causes
from firstcause.projections.run.views import HALTS, Next, RunSummary, State

_LISTED = 20
_DOUBTS_LISTED = 5
_DECISIONS = {"approve": (), "reject": ("--reason", "TEXT"), "supply": ("--result", "JSON")}


def print_writes(cli: Cli, store: Store, run: RunSummary, state: State, causes: Causes | None) -> None:
    """Those that may have taken effect, and those that lost their worker."""
    # A worker that holds the run settles its own.
    doubts = [] if run.held else narration.writes_in_doubt(state, causes)
    if doubts:
        cli.out.line()
        cli.out.wrapped([], Span(f"{narration.counted(len(doubts), 'write')} may have taken effect", "bad"))
    for doubt in doubts[:_DOUBTS_LISTED]:
        cli.out.wrapped(["  "], narration.next_words(doubt))
    if left := doubts[_DOUBTS_LISTED:]:
        cli.out.line(f"  … and {len(left):,} more")
    for write in state.cut_off_writes:
        events = list(store.events(run.run_id, write.step, write.tool_call_id))
        cli.out.line()
        cli.out.wrapped([], Span(" ".join(narration.cut_off_words(write, events)), "warn"))


def print_next(cli: Cli, store: Store, run: RunSummary, state: State) -> None:
    out = cli.out
    for repeated in () if run.erased else state.repeated_writes:
        out.line()
        what = f"Call {repeated.tool_call_id} of step {repeated.step} took effect twice."
        out.wrapped([], Span(f"{what} Undo one at the service, then record that:", "bad"))
        ids, step = [run.run_id, repeated.tool_call_id, "applied"], ["--step", str(repeated.step)]
        out.line("    ", Span(cli.command("receipt", ids=ids, options=[*step, "--reason", "TEXT"]), "name"))
    if state.forked_to:
        out.line()
        out.wrapped([], "The run is closed for good, as a fork has taken its place:")
        out.line("    ", Span(cli.command("show", ids=[state.forked_to]), "name"))
    elif state.cancellation and not run.erased:
        out.line()
        out.wrapped([], "Nothing runs until a new message comes, or the run is reopened:")
        out.line("    ", Span(cli.command("reopen", ids=[run.run_id]), "name"))
    elif state.halted and not run.erased:
        out.line()
        out.wrapped([], f"The run is halted: {HALTS[state.halted]}. To let it go on:")
        out.line("    ", Span(cli.command("reopen", ids=[run.run_id]), "name"))
    if state.queued:
        out.line()
        out.wrapped([], f"Waiting for a turn: {narration.counted(len(state.queued), 'message')}.")
    # Of a cancelled run, only a write of unknown outcome is still anybody's business.
    due = [each for each in state.next if not state.cancellation or each.action == "query_receipt"]
    due.sort(key=lambda each: each.action != "query_receipt")
    if not due or (state.halted and due[0].tool_call_id is None):
        return
    out.line()
    if run.held:
        out.wrapped([], Span(f"{run.worker or 'A worker'} holds the run. If another took over now", "bold"))
    else:
        out.line(Span("What to do next" if run.mode == "guarded" else "Left open", "bold"))
    open_to_people = run.mode == "guarded" and not run.erased
    for each in due[:_LISTED]:
        wait = f", not before {clock_time(each.not_before)}" if each.not_before else ""
        wait += f", by {clock_time(each.expires_at)}" if each.expires_at else ""
        out.wrapped(["  "], narration.next_words(each) + wait)
        if each.tool_call_id is not None and open_to_people:
            _print_commands(cli, store, run, each, each.tool_call_id)
    if left := due[_LISTED:]:
        more = cli.command("state", ids=[run.run_id], options=["--json"])
        out.line(f"  … and {len(left):,} more: ", Span(more, "name"))
    if run.held or state.cancellation:
        return
    if obstacle := _why_no_worker_takes_it(run, state):
        out.wrapped(["  "], Span(obstacle, "dim"))
    elif state.status == "failed" and not state.ready_at:
        out.wrapped(["  "], "The run has failed, so no worker takes it until a new message comes, or:")
        out.line("    ", Span(cli.command("reopen", ids=[run.run_id]), "name"))
    else:
        goes_on = "No worker holds the run. It goes on when a worker takes it, or your agent resumes it."
        out.wrapped(["  "], Span(goes_on, "dim"))


def _print_commands(cli: Cli, store: Store, run: RunSummary, next: Next, call_id: str) -> None:
    if next.action not in ("await_decision", "human", "request_access", "query_receipt"):
        return
    call = store.call(run.run_id, call_id, next.step)
    if call.ambiguous:
        cli.out.wrapped(["    "], "Two calls of this step have that id, so neither can be decided or run.")
        return
    if narration.is_being_run(call, run):
        return
    if narration.has_expired(call):
        cli.out.wrapped(["    "], "That time has passed, so the next worker records its rejection.")
        return
    [named] = store.event_page(EventQuery(run_id=run.run_id, after_seq=call.named_seq - 1), limit=1).items
    arguments = narration.arguments_of(named, call_id)
    # A person is about to vouch for these arguments, so they are shown whole.
    cli.out.wrapped(["    "], narration.call_words(call.tool, arguments, None))
    if call.repeats:
        cli.out.wrapped(["    "], Span(f"Approving it may repeat a write: {call.repeats}.", "bad"))
    if earlier := call.earlier:
        for word, seq in zip(("Earlier", "Since then"), earlier.known_seqs, strict=False):
            [known] = store.event_page(EventQuery(run_id=earlier.fork_id, after_seq=seq - 1), limit=1).items
            cli.out.wrapped(["    "], f"{word}: {narration.summary(known, None)}")
    # With its step, a command that is typed later cannot reach a newer call that reuses the id.
    step = ("--step", str(next.step))
    if next.action == "query_receipt":
        cli.out.line("    operation id ", call.operation_id or "unknown")
        attempt = ("--attempt", str(next.attempt)) if call.attempts > 1 else ()
        commands = [
            cli.command("receipt", ids=[run.run_id, call_id, outcome], options=[*step, *attempt])
            for outcome in ("applied", "not_applied")
        ]
    else:
        query = EventQuery(
            run_id=run.run_id, type="approval.requested", step=next.step, tool_call_id=call_id, last=1
        )
        cannot_run = any(map(narration.asks_for_a_result, store.event_page(query).items))
        decisions = _DECISIONS | ({"approve": ("--seen-seq", str(run.seq))} if call.repeats else {})
        commands = [
            cli.command("decide", ids=[run.run_id, call_id, decision], options=[*step, *more])
            for decision, more in decisions.items()
            if not (cannot_run and decision == "approve")
        ]
    for command in commands:
        cli.out.line("    ", Span(command, "name"))


def _why_no_worker_takes_it(run: RunSummary, state: State) -> str | None:
    if run.mode == "observed":
        return "This run was only observed, so it cannot be resumed."
    if run.erased:
        return "This run is erased, so it cannot be resumed."
    if run.needs_adoption:
        return "This run was restored from an export: an admin must adopt it before it resumes."
    if not state.for_workers:
        return "No worker takes this run. It goes on when its agent makes the call again."
    return None
