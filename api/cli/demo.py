"""`demo`: records three runs of a refund agent, and prints what the store makes of them."""

import itertools
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import typer

from firstcause.api import backends, narration
from firstcause.api.cli.cause_tree import print_causes
from firstcause.api.cli.context import Cli
from firstcause.api.cli.output import Span
from firstcause.api.cli.runs import print_heading
from firstcause.api.cli.show import explanations, print_timeline
from firstcause.api.demo.shop import ORDER_ID, Shop, answer, request_for
from firstcause.api.demo.worker import kill_after_refund
from firstcause.api.store import Store
from firstcause.projections.policy import Policy
from firstcause.projections.run.views import State
from firstcause.recorder.outcomes import Failed

DEMO_STORE = "firstcause-demo.db"
_RUNS = ("empty-order-id", "killed-worker", "waits-for-you")


def demo(cli: Cli) -> None:
    """See it work: a first cause, an approval, and a killed worker that pays once.

    It writes to firstcause-demo.db, and to another store only if --db names one.
    """
    # FIRSTCAUSE_DB is likely a store of real runs, and nothing can be taken out of a log.
    cli.db = DEMO_STORE if cli.db is None else cli.db
    with (
        backends.open(cli.db, tenant=cli.tenant, policy=Policy()) as store,
        tempfile.TemporaryDirectory(prefix="firstcause-demo-") as folder,
    ):
        suffix = _unused_suffix(store)
        story = _Story(cli, store, Shop(Path(folder, "ledger.jsonl"), f"demo{suffix}"))
        failed, killed, waiting = (name + suffix for name in _RUNS)
        story.errors_cascade(failed)
        story.refund_waits(killed)
        story.worker_is_killed(killed)
        paid_once = story.another_worker_resumes(killed)
        story.your_turn(failed, killed, waiting)
    if not paid_once:
        raise typer.Exit(1)


def _unused_suffix(store: Store) -> str:
    """Each demo has an agent of its own, so that its workers take no run of an earlier one."""
    choices = (f"-{number}" if number > 1 else "" for number in itertools.count(1))
    return next(suffix for suffix in choices if not any(store.runs(agent=f"demo{suffix}")))


class _Story:
    def __init__(self, cli: Cli, store: Store, shop: Shop) -> None:
        self.cli = cli
        self.store = store
        self.shop = shop

    def errors_cascade(self, run_id: str) -> None:
        self._chapter(
            "1. Which error came first?",
            "A customer asks for a refund and names no order. The agent goes on with an empty order id, "
            "and the run ends in what looks like a permission error.",
        )
        with suppress(Failed):
            answer(
                self.store.start(
                    run_id, agent=self.shop.agent, tools=self.shop.tools, message=request_for("")
                )
            )
        self.cli.print(
            self.store.causes(run_id), lambda causes: print_causes(self.cli, self.store, causes, every=False)
        )

    def refund_waits(self, run_id: str) -> None:
        self._chapter(
            "2. A refund waits for a person",
            "With the right order id the agent gets as far as the refund, which needs approval.",
        )
        self._ask(run_id)
        [call] = self._state(run_id).next
        self.store.decide(run_id, call.tool_call_id or "", "approve", actor="demo")

    def worker_is_killed(self, run_id: str) -> None:
        self._chapter(
            "3. The worker is killed just after it pays",
            "The demo approves the refund, and a worker process takes the run.",
        )
        pid = kill_after_refund(self.cli.target, self.cli.tenant, self.shop)
        self._say(f"Process {pid} paid the refund, and was killed before it could record that.")
        while self.store.run(run_id).held:
            time.sleep(0.05)
        self._state(run_id)

    def another_worker_resumes(self, run_id: str) -> bool:
        self._chapter(
            "4. Another worker resumes, and does not pay again",
            "It takes the run by itself, asks the shop for the receipt of that operation, and finishes.",
        )
        [approval] = self.store.events(run_id, type="decision.recorded")
        self.shop.work(self.store, "second-worker")
        self._state(run_id)
        refunds = self.shop.refunds()
        if self.cli.json:
            self.cli.out.json({"run_id": run_id, "ledger": refunds})
        else:
            events = self.store.events(run_id, after_seq=approval.seq - 1)
            print_timeline(
                self.cli.out,
                self.store,
                self.store.run(run_id),
                events,
                explanations(self.store.causes(run_id)),
            )
            self.cli.out.line()
            words = f"The shop's ledger holds {narration.counted(len(refunds), 'refund')}"
            self.cli.out.line(Span(words, "good" if len(refunds) == 1 else "bad"))
            for paid in refunds:
                self.cli.out.line(
                    f"  {paid['operation_id']}  order {paid['order_id']}  {paid['cents'] / 100:.2f}"
                )
        return len(refunds) == 1

    def your_turn(self, failed: str, killed: str, waiting: str) -> None:
        self._ask(waiting)
        cli, state = self.cli, self.store.state(waiting)
        if cli.json:
            cli.out.json(state)
            return
        [call] = state.next
        self._chapter(
            "Try next", f"The runs are in {cli.shown_db}, with one more that waits for your decision."
        )
        for command in (
            cli.command("runs"),
            cli.command("why", failed),
            cli.command("show", killed),
            cli.command("events", "--tool", "refund"),
            cli.command("decide", waiting, call.tool_call_id or "", "approve", "--step", str(call.step)),
        ):
            cli.out.line("  ", Span(command, "name"))
        if cli.out.is_terminal and not cli.on_server:
            cli.out.line()
            cli.out.line("Or in a browser: ", Span(cli.command("ui"), "name"))

    def _ask(self, run_id: str) -> None:
        self.store.send(run_id, request_for(ORDER_ID), agent=self.shop.agent)
        self.shop.work(self.store, "first-worker")

    def _state(self, run_id: str) -> State:
        def readable(state: State) -> None:
            print_heading(self.cli, self.store.run(run_id))
            for each in state.next:
                self.cli.out.wrapped(
                    [Span(f"  next: {each.action}  ", "warn")], narration.next_words(each), "    "
                )

        self.cli.print(state := self.store.state(run_id), readable)
        return state

    def _chapter(self, title: str, text: str) -> None:
        if not self.cli.json:
            self.cli.out.line()
            self.cli.out.line(Span(title, "bold"))
            self.cli.out.line(Span("─" * len(title), "dim"))
        self._say(text)

    def _say(self, text: str) -> None:
        if not self.cli.json:
            self.cli.out.wrapped([], text)
            self.cli.out.line()
        self.cli.out.flush()
