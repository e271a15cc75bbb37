"""Compares two runs by their tool calls."""
