"""The checkpoints of running trials, kept with the run so that any machine can go on from them."""

import hashlib
from contextlib import suppress

import msgspec

from aro_cluster.run.records import Curve, Hardware
from aro_datasets.errors import StoreError
from aro_datasets.store import Store

_DIGEST_BYTES = 32


class Checkpoint(msgspec.Struct, frozen=True):
    curve: Curve
    hardware: list[Hardware]
    state: bytes
    """Whatever the objective needs."""


def checkpoint_key(trial: int) -> str:
    return f"checkpoints/{trial:06d}.bin"


def save_checkpoint(store: Store, trial: int, checkpoint: Checkpoint) -> None:
    body = msgspec.msgpack.encode(checkpoint)
    with suppress(StoreError):  # A checkpoint only saves time. It is no reason to lose a healthy trial.
        store.write(checkpoint_key(trial), hashlib.sha256(body).digest() + body)


def load_checkpoint(store: Store, trial: int) -> Checkpoint | None:
    """None if it is absent or damaged. Training from the start then gives the same result."""
    data = store.read_optional(checkpoint_key(trial)) or b""
    digest, body = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    return msgspec.msgpack.decode(body, type=Checkpoint) if hashlib.sha256(body).digest() == digest else None
