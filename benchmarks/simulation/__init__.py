"""Plays random scenarios of tools, models, people and kills, and judges each by a ledger of its own."""
