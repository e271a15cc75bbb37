"""What one request may hold. The command line reads these too, so this module imports nothing."""

MAX_BODY_BYTES = 32 * 2**20
MAX_BATCH = 10_000
MAX_PROOF_BYTES = 256 * 2**20
"""Of a seal, and of one line of an export, whatever the limit on other bodies is."""
