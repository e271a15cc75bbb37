"""`invoke` has one review for all calls of a reply, and `astream` one for each. Both have retries."""

from functools import partial

from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelRetryMiddleware,
    ToolErrorMiddleware,
    ToolRetryMiddleware,
)
from langchain_core.tools import tool

from firstcause.integrations.langchain import create_agent, record
from tests.integrations import world as given
from tests.integrations.drivers import langgraph
from tests.support.graphs import Scripted, answers_to_reviews


def agent_for(world, store, job, child=False):
    @tool
    def lookup_order(order_id: str):
        """Looks an order up."""
        return world.lookup_order(order_id)

    @tool
    def refund(order_id: str, amount_cents: world.cents):
        """Pays an amount back."""
        return world.refund(order_id, amount_cents)

    @tool
    def research(question: str):
        """Asks a sub-agent."""
        return agent_for(world, store, job, True).invoke({"messages": [question]})["messages"][-1].text

    on_failure = "continue" if world.errors_to_model else "error"
    middleware = [
        ModelRetryMiddleware(initial_delay=0),
        ToolRetryMiddleware(tools=["refund"], on_failure=on_failure, initial_delay=0),
        HumanInTheLoopMiddleware(
            {"refund": world.needs_approval}, interrupt_mode="per_call" if job.stream else "batched"
        ),
        *([ToolErrorMiddleware(lambda error, _: str(error))] if world.errors_to_model else []),
    ]
    agent = create_agent(
        Scripted(ask=partial(world.model, child=child)),
        [lookup_order, refund, research],
        system_prompt=given.SYSTEM,
        middleware=middleware,
    )
    return record(agent, store, tools=world.tools, approver=job.approver, **job.hold)


def for_worker(world, store, job):
    return agent_for(world, store, job)


def work(world, store, job):
    decisions = {"approve": {"type": "approve"}, "reject": {"type": "reject", "message": given.REASON}}
    answers = partial(answers_to_reviews, {call: decisions[word] for call, word in job.decisions.items()})
    return langgraph.run(agent_for(world, store, job), world, job, answers)
