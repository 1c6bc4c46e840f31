"""Fetching a config, and nothing else, from the Hugging Face Hub."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from fxsum.errors import FxsumError
from fxsum.loaders.configs import model_in_repository
from fxsum.loaders.libraries import describe, require
from fxsum.loaders.request import Request

_SECONDS_TO_ANSWER = 15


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


@dataclass(frozen=True)
class HubRepository:
    """A repository, or one folder of it."""

    client: Any
    location: str
    subfolder: str
    revision: str | None

    def __str__(self) -> str:
        return f"hf:{self.location}/{self.subfolder}".rstrip("/")

    def find(self, filename: str) -> Path | None:
        """The file's copy in the client's cache; None if the repository has no such file."""
        hub, errors = self.client, import_module("huggingface_hub.errors")
        file = {
            "repo_id": self.location,
            "filename": f"{self.subfolder}/{filename}".lstrip("/"),
            "revision": self.revision,
        }
        try:
            # A download retries for half a minute when there is no network; this fails at once.
            hub.get_hf_file_metadata(hub.hf_hub_url(**file), timeout=_SECONDS_TO_ANSWER)
            with _no_progress_bars():
                return Path(hub.hf_hub_download(**file))
        except errors.HFValidationError as error:
            raise FxsumError(
                f"{self.location!r} is not a repository's name. Write hf:owner/name."
            ) from error
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.HfHubHTTPError):
                return None
            raise FxsumError(self._explain(error)) from error
        except Exception as error:
            cached = hub.try_to_load_from_cache(**file)
            if cached is None:
                raise FxsumError(self._explain(error)) from error
            # Anything but a path is the cache's record that the file does not exist.
            return Path(cached) if isinstance(cached, str) else None

    def _explain(self, error: Exception) -> str:
        errors = import_module("huggingface_hub.errors")
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        by_hand = "or pass the path of a config.json that you have"
        status = getattr(getattr(error, "response", None), "status_code", None)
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
            f"The Hugging Face Hub cannot be reached for {self} ({cause}), and its config is not "
            f"cached. Check the network connection and try again, {by_hand}."
        )


def hub_model(name: str, request: Request) -> Any:
    """`name` is owner/name[/folder][@revision], or what follows the host in a page's address."""
    path, _, revision = name.partition("?")[0].partition("@")
    parts = path.strip("/").removesuffix("/config.json").split("/")
    if len(parts) > 3 and parts[2] in ("tree", "blob", "resolve"):
        revision = parts[3]
        del parts[2:4]
    if ".." in parts or not all(parts):
        raise FxsumError(f"{request.name!r} names no repository. Write hf:owner/name.")
    try:
        client = require("huggingface_hub", request.name)
    except FxsumError:
        # Most repositories need transformers, which brings the client with it.
        require("transformers", request.name)
        raise
    repository = HubRepository(client, "/".join(parts[:2]), "/".join(parts[2:]), revision or None)
    return model_in_repository(repository, request)
