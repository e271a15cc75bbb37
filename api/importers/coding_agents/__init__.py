"""The files in which coding agents log their sessions, line by line.

Each agent's reader turns lines into the entries of `session.py`. `steps.py` turns entries into events, and
`saving.py` finds which of them the store lacks.
"""
