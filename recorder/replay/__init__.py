"""Runs the current code of an agent on what a run recorded."""
