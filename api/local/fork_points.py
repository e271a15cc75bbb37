"""What a run's log allows a fork: where its history ends, and whether it can have another prompt."""

from sqlalchemy import Connection

from firstcause.api.local.known_writes import record_at
from firstcause.eventstore import log
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import Record, read_event
from firstcause.projections.run.evolve import counts
from firstcause.projections.run.state import RunState


def fork_point(connection: Connection, run: RunKey, state: RunState, step: int) -> int:
    """The last seq before the step's last request, so that the model is sent what it was sent then."""
    point, end = None, state.seq
    for record in log.read_run(connection, run, content=False):
        if record.type == "run.superseded":
            end = record.seq - 1
            break
        if record.step is None or record.step < step or not counts(record):
            continue
        if record.type == "model.requested" and record.step == step:
            point = record.seq - 1
        elif record.type in ("model.requested", "model.responded") or record.tool_call_id:
            return point or record.seq - 1
    last = state.step_to_request if state.wants_model else state.step
    if point is None and step > last:
        raise Refused("invalid_request", f"before_step: run {run.run_id} has the steps 0 to {last}")
    return point or end


def check_takes_a_prompt(connection: Connection, run: RunKey) -> None:
    """Most frameworks send the instructions that their agent has, and say so as they take a run."""
    is_of_0_1_0 = False
    for record in log.read_run(connection, run, content=False):
        is_of_0_1_0 |= record.seq == 1 and "format" not in record.facts
        if "own_instructions" in record.facts or (is_of_0_1_0 and _shows_as_much(connection, run, record)):
            detail = f"system: the framework of run {run.run_id} sends its agent's own instructions"
            raise Refused("invalid_request", f"{detail}: change them in your code, and fork without `system`")
        is_of_0_1_0 &= record.type != "model.requested"  # by then the framework has shown itself


def _shows_as_much(connection: Connection, run: RunKey, record: Record) -> bool:
    """The three such integrations of release 0.1.0 declared nothing, so its runs are told by their marks."""
    if record.type != "model.requested":
        return record.type.startswith(("x.langgraph.", "x.pydantic_ai."))
    context = read_event(record_at(connection, run, record.seq)).data.get("context")
    return isinstance(context, dict) and context.keys() == {"agent"}  # the OpenAI Agents SDK
