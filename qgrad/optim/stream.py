"""The optimizer's own random keys, which depend on neither the rank nor torch's generator."""

import hashlib


def stream_key(seed: int, step: int, parameter: int, purpose: str) -> int:
    """The key for one tensor of one parameter at one step."""
    digest = hashlib.blake2b(f"{seed}/{step}/{parameter}/{purpose}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def buffer_purpose(name: str, item: int = 0) -> str:
    """The `purpose` of a buffer, or of one item of a list of them. Every kind of step must draw the same bits."""
    return f"optimizer_{name}/{item}"
