"""Plays random scenarios of tools, models, people and kills, and judges each by a ledger of its own.

A seed fixes every choice, but not the order of parallel calls or the moment at which a deadline passes, so a
replay of those can differ. There are no sub-agents, remote stores, frozen workers, or time-outs that a
framework enforces.
"""
