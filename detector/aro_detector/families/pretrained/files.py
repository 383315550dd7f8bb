"""The files of a pretrained network at one revision, from a folder, the hub's cache or the hub."""

import hashlib
import logging
import os
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import huggingface_hub
import msgspec
import safetensors.torch
from huggingface_hub import errors, hf_hub_download
from torch import Tensor

from aro_datasets.errors import AroError
from aro_detector.families.pretrained.names import PLAIN_NAME

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_LONGEST_WAIT = 60
"""Seconds for the hub's first answer."""
_FROM_SCRATCH = "Our own models can also train from scratch, with `--backbone none`."


class Files(ABC):
    """One network's files. `name` is what the user called it."""

    name: str
    revision: str

    @abstractmethod
    def find(self, file: str) -> Path | None: ...

    def document(self, file: str) -> dict[str, Any] | None:
        if not (path := self.find(file)):
            return None
        try:
            return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
        except (OSError, ValueError) as error:
            raise AroError(f"{path} cannot be read: {error}. Download it again.") from error

    def tensors(self, file: str = WEIGHTS) -> dict[str, Tensor]:
        """Read the weights, which may be in several shards."""
        paths = [self.find(file)]
        if not paths[0] and (index := self.document(f"{file}.index.json")):
            shards = sorted(set(map(str, index.get("weight_map", {}).values())))
            paths = [self.find(shard) if re.fullmatch(PLAIN_NAME, shard) else None for shard in shards]
        tensors: dict[str, Tensor] = {}
        for path in paths:
            if not path:
                raise AroError(
                    f"{self.name} has no whole {file}. Other formats can run code, so they are not read. "
                    "Save the network as safetensors with its own library, and give that folder."
                )
            try:
                tensors |= safetensors.torch.load_file(path)
            except (OSError, safetensors.SafetensorError) as error:
                raise AroError(f"{path} is damaged: {error}. Download it again.") from error
        return tensors


class Folder(Files):
    """A folder as `save_pretrained` or `hf download` leaves it. Its revision is a digest of what is read."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._folder = name, Path(os.path.expanduser(name))  # noqa: PTH111
        if not self.find(CONFIG):
            fault = f"has no {CONFIG}" if self._folder.is_dir() else "is not a folder"
            typed = name.removeprefix(f"{Path.cwd()}{os.sep}").removeprefix("./")
            on_hub = re.fullmatch(f"{PLAIN_NAME}/{PLAIN_NAME}", typed) and not self._folder.is_dir()
            hint = f" For the hub's model of that name, write hf/{typed}." if on_hub else ""
            raise AroError(f"{name} {fault}. Give the folder that holds {CONFIG} and {WEIGHTS}.{hint}")
        digest = hashlib.sha256()
        for pattern in (CONFIG, "*processor_config.json", "model*.safetensors"):
            for path in sorted(self._folder.glob(pattern)):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        self.revision = f"sha256:{digest.hexdigest()}"
        if revision not in (None, self.revision):
            raise AroError(f"{name} has changed since the training began. Put it back, or give another --out.")

    def find(self, file: str) -> Path | None:
        return path if (path := self._folder / file).is_file() else None


class Repository(Files):
    """A model on the hub. The cache is asked first, so what it holds needs no network."""

    def __init__(self, name: str, repository: str, revision: str | None, first_file: str) -> None:
        self.name, self._repository, self.revision = name, repository, revision or "main"
        self._answered = False
        if not (path := self.find(first_file)):
            raise AroError(f"{name} has no {first_file}. Only transformers' and timm's safetensors are read.")
        self.revision = path.parent.name  # The cache names a snapshot by its commit.

    def find(self, file: str) -> Path | None:
        try:
            cached = huggingface_hub.try_to_load_from_cache(self._repository, file, revision=self.revision)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
            self._reach(file)
            return Path(hf_hub_download(self._repository, file, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.RevisionNotFoundError as error:
            raise AroError(f"{self._repository} has no revision {self.revision!r} on the hub.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise AroError(
                f"The hub has no open model {self._repository}. Check the name. For a private or gated model, "
                "accept its terms on the hub, and run `hf auth login`."
            ) from error
        except Exception as error:  # The hub's client, its HTTP library and the disk each raise their own.
            raise self._unreachable(error) from error

    def _reach(self, file: str) -> None:
        """Ask once, since a download would retry for long, or wait as long as HF_HUB_ETAG_TIMEOUT says."""
        if self._answered:
            return
        url = huggingface_hub.hf_hub_url(self._repository, file, revision=self.revision)
        wait = min(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT)
        try:
            huggingface_hub.get_hf_file_metadata(url, timeout=wait)
        except errors.RemoteEntryNotFoundError:
            pass  # The download notes that in the cache.
        else:
            logging.getLogger(__name__).warning("Downloading %s from the Hugging Face hub.", self._repository)
        self._answered = True

    def _unreachable(self, error: Exception) -> AroError:
        folder = self._repository.partition("/")[2]
        revision = f" --revision {self.revision}" * (self.revision != "main")
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        if isinstance(error, errors.OfflineModeIsEnabled):
            cause = "HF_HUB_OFFLINE is set"
        return AroError(
            f"{self.name} is not in the Hugging Face cache, and could not be downloaded ({cause}). "
            "On a machine that reaches the hub, run\n"
            f"  hf download {self._repository}{revision} --include '*.json' --include '*.safetensors' "
            f"--local-dir {folder}\n"
            f"Copy that folder here, and give ./{folder} in place of {self.name}. {_FROM_SCRATCH}"
        )
