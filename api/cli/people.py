"""What a person tells a run: `decide`, `withdraw`, `receipt`, `cancel`, `reopen`, `fork` and `reclassify`."""

from typing import Annotated, Any, Literal

import typer

from firstcause.api import narration
from firstcause.api.cli.context import Cli
from firstcause.api.cli.events import masked
from firstcause.api.cli.next_steps import print_next
from firstcause.api.cli.options import Actor, Reason, RunId, login_name, text_option
from firstcause.api.cli.output import Span
from firstcause.api.cli.runs import print_heading
from firstcause.api.store import Store
from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import Budget, Verdict
from firstcause.eventstore.queries import checked
from firstcause.eventstore.signals import Action, Category, Location
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import present
from firstcause.projections.run.views import Fork
from firstcause.recorder.schemas import Mismatch, arguments_in

CallId = Annotated[str, typer.Argument(metavar="CALL", help="The tool call's id.")]
CallStep = Annotated[
    int | None, typer.Option("--step", min=0, metavar="N", help="The call's step, if several use its id.")
]
Result = Annotated[str | None, text_option("--result", "The call's result, as JSON or plain text.", "RESULT")]


def decide(
    cli: Cli,
    run: RunId,
    call: CallId,
    decision: Annotated[Verdict, typer.Argument(metavar="approve|reject|supply", help="Your decision.")],
    result: Result = None,
    arguments: Annotated[
        str | None, text_option("--arguments", "Approve with these in place of the model's.", "JSON")
    ] = None,
    reason: Reason = None,
    actor: Actor = None,
    step: CallStep = None,
    seen_seq: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="The run's last event when you looked at the call."),
    ] = None,
) -> None:
    """Approve or reject a call that waits, or supply its result."""
    if (decision == "supply") != (result is not None):
        problem = "supply needs it" if result is None else "it goes only with supply"
        raise typer.BadParameter(problem, param_hint="--result")
    if arguments is not None and decision != "approve":
        raise typer.BadParameter("it goes only with approve", param_hint="--arguments")
    value, changed, store = _value(result), _object(arguments), cli.open()
    decided = store.decide(
        run,
        call,
        decision,
        step=step,
        result=value,
        arguments=changed,
        actor=actor or login_name(),
        reason=reason,
        seen_seq=seen_seq,
    )
    _report(cli, store, decided)


def withdraw(
    cli: Cli, run: RunId, call: CallId, reason: Reason = None, actor: Actor = None, step: CallStep = None
) -> None:
    """Take back an approval, or a not_applied, that no attempt has used."""
    store = cli.open()
    _report(cli, store, store.withdraw(run, call, step=step, actor=actor or login_name(), reason=reason))


def receipt(
    cli: Cli,
    run: RunId,
    call: CallId,
    outcome: Annotated[
        Literal["applied", "not_applied"],
        typer.Argument(metavar="applied|not_applied", help="What you found at the service."),
    ],
    result: Result = None,
    reason: Reason = None,
    actor: Actor = None,
    step: CallStep = None,
    attempt: Annotated[
        int | None, typer.Option("--attempt", min=1, metavar="N", help="The attempt that you looked up.")
    ] = None,
) -> None:
    """Record whether a write of unknown outcome took effect."""
    if outcome == "not_applied" and result is not None:
        raise typer.BadParameter("it goes only with applied", param_hint="--result")
    value, store = _value(result), cli.open()
    recorded = store.receipt(
        run,
        call,
        outcome,
        step=step,
        attempt=attempt,
        result=value,
        actor=actor or login_name(),
        reason=reason,
    )
    _report(cli, store, recorded)


def cancel(cli: Cli, run: RunId, reason: Reason = None, actor: Actor = None) -> None:
    """Stop a run and the open runs below it, until it is reopened."""
    store = cli.open()
    _report(cli, store, store.cancel(run, reason or "user", actor=actor or login_name()))
    if store.run(run).status == "completed":
        cli.err.line("The run had already completed, so there was nothing to stop.")


def reopen(
    cli: Cli,
    run: RunId,
    reason: Reason = None,
    actor: Actor = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="A new budget of steps, in all.")] = None,
    tokens: Annotated[int | None, typer.Option(metavar="N", help="A new budget of tokens, in all.")] = None,
    usd: Annotated[float | None, typer.Option(metavar="X", help="A new budget of dollars, in all.")] = None,
) -> None:
    """Let a cancelled, failed or halted run go on. It runs nothing."""
    limits = present(steps=steps, tokens=tokens, usd=usd)
    budget, store = checked(Budget, **limits) if limits else None, cli.open()
    _report(cli, store, store.reopen(run, actor=actor or login_name(), reason=reason, budget=budget))


def fork(
    cli: Cli,
    run: RunId,
    before_step: Annotated[
        int | None,
        typer.Option(
            "--before-step", min=0, metavar="N", help="The step to ask again. By default, the newest."
        ),
    ] = None,
    new_id: Annotated[
        str | None, text_option("--new-id", "The fork's id. By default, a random one.", "ID")
    ] = None,
    system: Annotated[
        str | None, text_option("--system", "A system prompt in place of the run's.", "TEXT")
    ] = None,
    reason: Reason = None,
    actor: Actor = None,
) -> None:
    """Start a new run from before a step, and close this one. No write is made twice."""
    store = cli.open()
    made = store.fork(run, before_step, new_id, system, actor=actor or login_name(), reason=reason)

    def in_words(made: Fork) -> None:
        began = f"Run {made.run_id} goes on from before step {made.before_step}"
        cli.out.wrapped([], f"{began}, and run {made.forked_from} is closed.")
        print_next(cli, store, store.run(made.run_id), store.state(made.run_id))

    cli.print(made, in_words)


def reclassify(
    cli: Cli,
    run: RunId,
    error: Annotated[str, typer.Argument(metavar="ERROR", help="Its event id, or its number in why.")],
    category: Annotated[Category, typer.Argument(metavar="CATEGORY", help="Its right category.")],
    action: Annotated[Action | None, typer.Option(help="What it calls for.", metavar="ACTION")] = None,
    location: Annotated[Location | None, typer.Option(help="Where the fault lies.")] = None,
    reason: Reason = None,
    actor: Actor = None,
) -> None:
    """Correct an error's classification. The log keeps both."""
    store = cli.open()
    errors = store.causes(run).errors
    ids = {str(each.seq): each.event_id for each in errors} | {
        each.event_id: each.event_id for each in errors
    }
    event_id = ids.get(error) or ids.get(error.removeprefix("#"))
    if event_id is None:
        raise Refused("not_found", f"run {run} has no error {error}")
    corrected = store.reclassify(
        run, event_id, category, action=action, location=location, actor=actor or login_name(), reason=reason
    )
    _report(cli, store, corrected)


def _object(arguments: str | None) -> dict[str, Any] | None:
    try:
        return None if arguments is None else arguments_in(arguments.strip() or "?")
    except Mismatch as mismatch:
        raise typer.BadParameter(str(mismatch), param_hint="--arguments") from None


def _value(result: str | None) -> Any:
    if result is None:
        return None
    try:
        return codec.parse(result)
    except ValueError as error:
        # A result cannot be taken back, and this one was most likely meant as an object.
        if result.lstrip().startswith("{"):
            raise typer.BadParameter(f"it is not valid JSON: {error}", param_hint="--result") from None
        return result


def _report(cli: Cli, store: Store, event: Event) -> None:
    def readable(event: Event) -> None:
        call = f" (step {event.step}, call {event.tool_call_id})" if event.tool_call_id else ""
        cli.out.wrapped([Span(f"Recorded as #{event.seq}: ", "good")], narration.summary(event) + call)
        run = store.run(event.run_id)
        print_heading(cli, run)
        if run.mode == "guarded":
            print_next(cli, store, run, store.state(run.run_id))

    cli.print(masked(event), readable)
