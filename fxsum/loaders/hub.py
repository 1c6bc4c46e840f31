"""Fetching a config, and nothing else, from the Hugging Face Hub."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fxsum.errors import FxsumError
from fxsum.loaders.headers import entries_in
from fxsum.loaders.libraries import describe, require
from fxsum.loaders.repository import CONFIG_FILES
from fxsum.loaders.request import Request

_SECONDS_TO_ANSWER = 15
_HOST = re.compile(r"^((https?://)?(www\.)?(huggingface\.co|hf\.co)/|hf://)")


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    utils = import_module("huggingface_hub.utils")
    shown = not utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            utils.enable_progress_bars()


def _status_of(error: object) -> int:
    """Return the HTTP status that an error carries, or 0 if the Hub did not answer."""
    return getattr(getattr(error, "response", None), "status_code", None) or 0


@dataclass(frozen=True)
class HubRepository:
    """A repository, or one folder of it."""

    client: Any
    location: str
    subfolder: str
    revision: str | None
    cautions: list[str]

    def __str__(self) -> str:
        return f"hf:{self.location}/{self.subfolder}".rstrip("/")

    def find(self, filename: str) -> Path | None:
        """The file's copy in the client's cache; None if the repository has no such file."""
        hub, errors = self.client, import_module("huggingface_hub.errors")
        file = self._file(filename)
        try:
            # With no network a download would retry for half a minute, and this fails at once.
            with suppress(errors.HfHubHTTPError):
                hub.get_hf_file_metadata(hub.hf_hub_url(**file), timeout=_SECONDS_TO_ANSWER)
            with _no_progress_bars():
                return Path(hub.hf_hub_download(**file))
        except errors.HFValidationError as error:
            raise FxsumError(
                f"{self.location!r} is not a repository's name. Write hf:owner/name."
            ) from error
        except Exception as error:
            answers = (each for each in (error, error.__cause__) if each and _status_of(each))
            cause = next(answers, error)
            # A mirror's 404 does not say that it is the file which is missing.
            more_is_missing = errors.RepositoryNotFoundError | errors.RevisionNotFoundError
            if _status_of(cause) == 404 and not isinstance(cause, more_is_missing):
                return None
            return self._without_an_answer(filename, cause)

    def _without_an_answer(self, filename: str, error: BaseException) -> Path | None:
        """Answer from the cache. A file that it knows nothing of may or may not exist."""
        found = self.client.try_to_load_from_cache(**self._file(filename))
        if found is not None:
            return Path(found) if isinstance(found, str) else None
        status = _status_of(error)
        if status >= 500 or status == 429 or not any(map(self._cached, CONFIG_FILES)):
            raise FxsumError(self._explain(error, filename)) from error
        doubt = f"The Hub gave no answer for {self}, so it is taken to have only its cached files."
        if not self.client.constants.HF_HUB_OFFLINE and doubt not in self.cautions:
            self.cautions.append(doubt)
        return None

    def shapes_in(self, filename: str) -> dict[str, tuple[int, ...]]:
        """Read the shapes in a safetensors file from its header alone; none if that fails."""
        if cached := self._cached(filename):
            return {name: entry.shape for name, entry in entries_in(cached).items()}
        errors, file = import_module("huggingface_hub.errors"), self._file(filename)
        try:
            header = self.client.parse_safetensors_file_metadata(**file)
        except Exception as error:
            if not isinstance(error, errors.EntryNotFoundError | errors.OfflineModeIsEnabled):
                self.cautions.append(f"The shapes in {self}/{filename} could not be read.")
            return {}
        return {name: tuple(tensor.shape) for name, tensor in header.tensors.items()}

    def _file(self, filename: str) -> dict[str, Any]:
        path = f"{self.subfolder}/{filename}".lstrip("/")
        return {"repo_id": self.location, "filename": path, "revision": self.revision}

    def _cached(self, filename: str) -> Path | None:
        found = self.client.try_to_load_from_cache(**self._file(filename))
        return Path(found) if isinstance(found, str) else None

    def _explain(self, error: BaseException, filename: str) -> str:
        errors = import_module("huggingface_hub.errors")
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        by_hand = "or pass the path of a config.json that you have"
        status = _status_of(error)
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{self} is gated. Accept its terms at https://huggingface.co/{self.location} and "
                f"{log_in}, {by_hand}."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self} has no branch, tag or commit named {self.revision!r}."
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
            return (
                f"{self} was not found on the Hugging Face Hub, or is closed to you (HTTP "
                f"{status}). Check the spelling; for a private or gated repository, {log_in}."
            )
        if isinstance(error, errors.OfflineModeIsEnabled):
            return f"{self} is not cached and HF_HUB_OFFLINE is set. Unset it, {by_hand}."
        cause = f"HTTP {status}" if status else describe(error)
        return (
            f"The Hugging Face Hub cannot be reached for {self} ({cause}), and {filename} is not "
            f"cached. Check the network connection and try again, {by_hand}."
        )


def _parts_of(name: str, client: Any) -> tuple[str, str | None]:
    """Split a name or an address into owner/name[/folder], and the revision."""
    if hasattr(client, "parse_hf_uri") and ("://" in name or _HOST.match(name)):
        with suppress(ValueError):
            uri = client.parse_hf_uri(name, client.constants.ENDPOINT)
            if uri.type != "model":
                raise FxsumError(f"{name} is the address of a {uri.type}. Name a model.")
            return f"{uri.id}/{uri.path_in_repo}", uri.revision
    path, _, revision = _HOST.sub("", name).partition("?")[0].partition("@")
    parts = path.strip("/").split("/")
    if len(parts) > 3 and parts[2] in ("tree", "blob", "resolve"):
        revision = unquote(parts[3])
        del parts[2:4]
    return "/".join(parts), revision or None


def repository_named(name: str, request: Request) -> HubRepository:
    """Return the repository of owner/name[/folder][@revision], or of any address of it."""
    try:
        client = require("huggingface_hub", request.name)
    except FxsumError:
        # Most repositories need transformers, which brings the client with it.
        require("transformers", request.name)
        raise
    path, revision = _parts_of(name, client)
    parts = path.strip("/").split("/")
    if parts[2:] and parts[-1].endswith((".json", ".safetensors", ".bin", ".md")):
        parts.pop()  # a file's page stands for its folder
    if ".." in parts or not all(parts):
        raise FxsumError(f"{request.name!r} names no repository. Write hf:owner/name.")
    return HubRepository(
        client, "/".join(parts[:2]), "/".join(parts[2:]), revision, request.cautions
    )
