"""A workflow on SQLite that waits in `recv`, with the refund as a step.

One worker has the executor id that started the run, as after a restart. A rival has its own.
"""

from dbos import DBOS, SetWorkflowID

from benchmarks.contenders.durable_workflow import Workflow
from benchmarks.frameworks.trial import ANSWER, ARGUMENTS, PATIENCE_S, RUN_ID, Trial


def launch(trial: Trial, executor_id: str):
    @DBOS.step()
    def refund(order_id: str):
        return trial.refund(order_id)

    @DBOS.workflow()
    def refund_agent():
        DBOS.set_event("waits", True)
        if DBOS.recv(timeout_seconds=PATIENCE_S):
            refund(**ARGUMENTS)
        return ANSWER

    Workflow(str(trial.folder / "dbos.db"), executor_id)
    return refund_agent


def start(trial: Trial):
    refund_agent = launch(trial, "first")
    with SetWorkflowID(RUN_ID):
        DBOS.start_workflow(refund_agent)
    DBOS.get_event(RUN_ID, "waits")


def approve(trial: Trial):
    launch(trial, "first" if trial.fault in (None, "kill") or trial.is_first() else "second")
    trial.has_loaded()
    DBOS.send(RUN_ID, True)
    trial.wait_for_the_end(lambda: DBOS.get_workflow_status(RUN_ID).status == "SUCCESS")
    return DBOS.get_result(RUN_ID)
