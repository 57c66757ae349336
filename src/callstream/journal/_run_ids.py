"""The fixed-length form of a run id. Stores persist it in keys and file names, so it must never change."""

import hashlib


def hash_run_id(run_id: str) -> bytes:
    return hashlib.sha256(run_id.encode()).digest()
