"""Tells a fork of a write that a closed run turns out to have made, as when a lost worker reports."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from firstcause.api.local.change import Locked
from firstcause.api.local.families import rows_below
from firstcause.api.local.known_writes import RunWrites, Write
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.own_events import WriteRepeated, WriteRepeatedData
from firstcause.projections.run.calls import CallKey

Lock = Callable[[str], AbstractContextManager[Locked]]


def pass_on(lock: Lock, run_id: str, keys: Sequence[CallKey]) -> None:
    """In the transaction that has just stored the news of these calls, so that no crash can lose it."""
    with lock(run_id) as closed:
        own = RunWrites(closed.connection, closed.change.head.run)
        for call in own.calls():
            if call.key in keys and (write := own.write_of(call)):
                for repeat in _tell_the_forks(lock, closed.row.forked_to, write):
                    if list(call.key) not in closed.change.state.repeated_writes:
                        repeated = WriteRepeated(step=call.step, tool_call_id=call.id, data=repeat)
                        closed.change.append_own(repeated)


def _tell_the_forks(lock: Lock, fork_id: str | None, write: Write) -> list[WriteRepeatedData]:
    """Returns the equal writes that they have sent without knowing of this one."""
    repeats: list[WriteRepeatedData] = []
    while fork_id:
        locking, fork_id = lock(fork_id), None
        try:
            with locking as fork:
                own = RunWrites(fork.connection, fork.change.head.run)
                if any(_says_the_same(each, write) for each in own.known()):
                    break
                write.tell(fork.change, "later")
                repeats += _sent_too(fork, write) if write.facts["ending"] == "done" else ()
                fork_id = fork.row.forked_to
        except Refused as refusal:
            if refusal.code != "not_found":  # as in a store into which only the closed run was restored
                raise
    return repeats


def _says_the_same(known: Write, write: Write) -> bool:
    return (known.facts["of"], known.facts["ending"]) == (write.facts["of"], write.facts["ending"])


def _sent_too(fork: Locked, write: Write) -> Iterator[WriteRepeatedData]:
    if write.facts["repeatable"]:
        return
    equal = set(write.fingerprints(b""))
    for row in (fork.row, *rows_below(fork.connection, fork.row.tenant, fork.row.run_id)):
        own = RunWrites(fork.connection, RunKey(row.run_no, row.run_id))
        for call in own.calls():
            is_other = call.tool == write.facts["tool"] and call.operation_id != write.facts["operation_id"]
            other = own.write_of(call) if is_other else None
            if other and other.facts["ending"] != "refused" and equal.intersection(other.fingerprints(b"")):
                yield WriteRepeatedData(first_seq=call.answer_seq or call.named_seq, first_run_id=row.run_id)
