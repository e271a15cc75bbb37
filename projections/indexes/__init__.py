"""Indexes across runs, and the one consumer of the feed that keeps them."""
