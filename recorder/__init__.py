"""The recorder: what an agent loop calls. It stands on the public surface of a store, local or remote.

Its policy is written once, as generators of `steps`, which `blocking` and `awaiting` carry out.
"""
