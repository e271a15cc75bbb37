"""The worker: it takes each run of its agents that has work, and calls the agent's function with it."""
