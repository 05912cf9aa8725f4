"""Seeds that depend on what is being drawn, never on timing or on which rank draws it."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())
