from langchain import agents

from benchmarks.frameworks.long_runs import REQUEST, Script, look_up
from benchmarks.frameworks.long_runs.with_langgraph import CONFIG, model_for, next_reply
from firstcause.integrations.langchain import create_agent, record


def run(script: Script):
    given = model_for(lambda: next_reply(script)), [look_up]
    agent = record(create_agent(*given), **script.recording) if script.store else agents.create_agent(*given)
    agent.invoke({"messages": [REQUEST]}, CONFIG)
