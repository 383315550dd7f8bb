"""Stores running trials' checkpoints and the best trials' weights with the run, where any machine finds them."""

import hashlib
from collections.abc import Container, Iterable
from contextlib import suppress

import msgspec

from aro_cluster.run.records import Curve, Hardware
from aro_datasets.errors import StoreError
from aro_datasets.storage.store import Store

BEST_WEIGHTS = "best.pt"

_FOLDER = "checkpoints"
_DIGEST_BYTES = 32


class DamagedCheckpointError(Exception):
    """A checkpoint does not match its checksum."""


class Checkpoint(msgspec.Struct, frozen=True):
    """All that a trial needs to go on after an interruption."""

    curve: Curve
    hardware: list[Hardware]
    state: bytes
    """The trainer's own."""


def checkpoint_key(trial: int) -> str:
    return f"{_FOLDER}/{trial:06d}.bin"


def weights_key(trial: int) -> str:
    return f"{_FOLDER}/{trial:06d}.pt"


def has_weights(store: Store, trial: int) -> bool:
    return weights_key(trial).removeprefix(f"{_FOLDER}/") in store.names(_FOLDER)


def prune(store: Store, ended: Container[int], kept: Iterable[int]) -> None:
    """Deletes the files of the trials that have ended, except the weights of those kept."""
    spared = set(map(weights_key, kept))
    for name in store.names(_FOLDER):
        number, key = name.partition(".")[0], f"{_FOLDER}/{name}"
        if not number.isdecimal() or key in spared:
            continue
        if (trial := int(number)) in ended and key in (checkpoint_key(trial), weights_key(trial)):
            store.delete(key)


def save_checkpoint(store: Store, trial: int, checkpoint: Checkpoint) -> None:
    body = msgspec.msgpack.encode(checkpoint)
    with suppress(StoreError):  # A checkpoint only saves time. It is no reason to lose a healthy trial.
        store.write(checkpoint_key(trial), hashlib.sha256(body).digest() + body)


def load_checkpoint(store: Store, trial: int) -> Checkpoint | None:
    data = store.read_optional(checkpoint_key(trial))
    if data is None:
        return None
    digest, body = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    if hashlib.sha256(body).digest() != digest:
        raise DamagedCheckpointError(f"{store.locate(checkpoint_key(trial))} is damaged.")
    return msgspec.msgpack.decode(body, type=Checkpoint)
