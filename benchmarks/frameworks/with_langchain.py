"""Alone: `SqliteSaver` with `durability="sync"`, and `HumanInTheLoopMiddleware`, answered by its id."""

from langchain import agents
from langchain.agents.middleware import HumanInTheLoopMiddleware

from benchmarks.frameworks.trial import REQUEST, Trial
from benchmarks.frameworks.with_langgraph import CONFIG, Model, resume, saver_for
from firstcause.integrations.langchain import create_agent, record


def agent_for(trial: Trial):
    def refund(order_id: str):
        """Pays an order back."""
        return trial.refund(order_id)

    middleware = [HumanInTheLoopMiddleware({"refund": True})]
    if trial.is_recorded:
        return record(create_agent(Model(), [refund], middleware=middleware), **trial.recording)
    return agents.create_agent(Model(), [refund], middleware=middleware, checkpointer=saver_for(trial))


def start(trial: Trial):
    agent_for(trial).invoke({"messages": [REQUEST]}, CONFIG, durability="sync")


def approve(trial: Trial):
    return resume(trial, agent_for(trial), {"decisions": [{"type": "approve"}]})
