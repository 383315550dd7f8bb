"""The journal: numbered, write-once records. It is the only truth about a run."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import msgspec

from aro_cluster.run.records import FORMAT_VERSION, Record
from aro_datasets.errors import AroError, refuse_newer
from aro_datasets.storage.store import Store

FOLDER = "journal"
_READERS = 16


class TakenOverError(AroError):
    """Another driver wrote the next record first."""


def refuse_unsafe_store(store: Store) -> None:
    """Raises if the store would let two drivers write the same record."""
    store.check_create(FOLDER)


class _Envelope(msgspec.Struct):
    version: int
    sha256: str
    record: msgspec.Raw


class Journal:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._length = 0

    def read(self) -> list[Record]:
        numbers = [name.removesuffix(".json") for name in self._store.names(FOLDER)]
        # A listing may skip records that appear while it runs, so only its highest number is used.
        length = max((int(number) + 1 for number in numbers if number.isdecimal()), default=0)
        with ThreadPoolExecutor(_READERS) as pool:
            records = list(pool.map(self._read_one, range(length)))
        self._length = length
        return records

    def first(self) -> Record | None:
        return None if self._store.read_optional(_key(0)) is None else self._read_one(0)

    def append(self, record: Record) -> None:
        body = msgspec.json.encode(record)
        data = msgspec.json.encode(_Envelope(FORMAT_VERSION, hashlib.sha256(body).hexdigest(), msgspec.Raw(body)))
        key = _key(self._length)
        # A retry after a lost reply finds the key taken, by this very record.
        if not self._store.create(key, data) and self._store.read(key) != data:
            raise TakenOverError(
                f"Another process has taken over {self._store.location}, so this one has stopped."
            )
        self._length += 1

    def _read_one(self, number: int) -> Record:
        place = self._store.locate(_key(number))
        remedy = "Restore it from a copy, or move it and all later records away to go on from before it."
        data = self._store.read_optional(_key(number))
        if data is None:
            raise AroError(f"{place} is missing. {remedy}")
        try:
            envelope = msgspec.json.decode(data, type=_Envelope)
            refuse_newer(envelope.version, FORMAT_VERSION, place)
            if hashlib.sha256(envelope.record).hexdigest() != envelope.sha256:
                raise ValueError("wrong checksum")
            return msgspec.json.decode(envelope.record, type=Record)
        except (msgspec.DecodeError, ValueError) as error:
            raise AroError(f"{place} is damaged ({error}). {remedy}") from error


def _key(number: int) -> str:
    return f"{FOLDER}/{number:08d}.json"
