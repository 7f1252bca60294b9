"""ModelScope, through its client `modelscope-hub`, which is an extra.

The client's own cache keeps a branch's files in one folder, overwrites them, and notes no commit.
So each commit gets a folder of ours beside it, with hard links to what other tools have fetched.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from modelscope_hub import HubApi, HubConfig, errors

from wenxin_appzoo.common.files import atomic_text
from wenxin_appzoo.models_hub.failures import NotFound, Unavailable
from wenxin_appzoo.models_hub.hub import File, Hub, Listing, Snapshot

_DEFAULT_BRANCH = "master"
_COMMIT = re.compile(r"[0-9a-f]{7,64}")


class _Anonymous(HubConfig):
    def get_session_id(self) -> str:
        return "none"  # In place of a lasting id for this machine, sent with each request.


class ModelScope(Hub):
    name = "modelscope"
    token_variable = "MODELSCOPE_API_TOKEN"
    cache_variable = "MODELSCOPE_CACHE"
    elsewhere = "set MODELSCOPE_ENDPOINT to a site that you can reach"

    def __init__(self, repo: str) -> None:
        super().__init__(repo)
        # Else the client fetches an address that the hub names, to learn its Alibaba Cloud region.
        os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
        self._config = _Anonymous()
        self._api = HubApi(self._config)
        self._store = self._config.cache_dir / "wenxin_appzoo" / repo

    @property
    def endpoint(self) -> str:
        return str(self._config.endpoint)

    def cached(self, revision: str | None) -> Snapshot | None:
        ref = self._ref(revision)
        commit = ref.read_text(encoding="utf-8") if ref.is_file() else None
        if commit and (folder := self._folder(commit)).is_dir():
            return Snapshot(folder, commit)
        # In its older layout, the client gives one folder whatever revision is asked for.
        shared = None if revision else self._shared(None)
        return Snapshot(shared, None) if shared else None

    def list_files(self, revision: str | None) -> Listing:
        branch = revision or _DEFAULT_BRANCH
        with self._explained(revision):
            # Only this call keeps the commit that last changed each file.
            entries = self._api.legacy.list_repo_files(self.repo, "model", branch, recursive=True)
            if not entries:
                raise self._not_found(revision)
            newest = max(entries, key=lambda entry: entry.get("CommittedDate") or 0)
            stated = _COMMIT.fullmatch(newest.get("Revision") or "")
            commit = stated[0] if stated else branch
            for name in {branch, commit}:
                with atomic_text(self._ref(name)) as ref:
                    ref.write(commit)
        files = {
            entry["Path"]: File(entry.get("Size"), entry.get("Sha256") or None)
            for entry in entries
            if entry.get("Type") != "tree"
        }
        return Listing(revision, commit, files)

    def download(self, listing: Listing, name: str) -> Path:
        file, folder = listing.files[name], self._folder(listing.commit)
        draft = folder.with_name(f"{folder.name}.partial")
        with self._explained(listing.revision):
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            if file.sha256 and (shared := self._shared(listing.revision)):
                with suppress(OSError):  # The client keeps it only if its checksum is right.
                    (draft / name).hardlink_to(shared / name)
            path = self._api.download_file(
                self.repo,
                "model",
                name,
                revision=listing.revision,
                local_dir=draft,
                expected_sha256=file.sha256,
                file_size=file.size,
            )
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            return path.replace(folder / name)

    def _shared(self, revision: str | None) -> Path | None:
        """The folder in the client's own cache, which is only read."""
        with suppress(errors.CacheNotFound):
            branch = revision or _DEFAULT_BRANCH
            return self._api.download_repo(
                self.repo, "model", revision=branch, local_files_only=True
            )
        return self._shared(None) if revision else None

    def _folder(self, commit: str) -> Path:
        return self._store / "snapshots" / quote(commit, safe="")

    def _ref(self, revision: str | None) -> Path:
        return self._store / "refs" / quote(revision or _DEFAULT_BRANCH, safe="")

    @contextmanager
    def _explained(self, revision: str | None) -> Iterator[None]:
        try:
            yield
        except errors.NotExistError:
            raise self._not_found(revision) from None
        except errors.RateLimitError as error:
            wait = {} if error.retry_after is None else {"Retry-After": f"{error.retry_after:.0f}"}
            raise self._rate_limited(wait) from None
        except (errors.AuthenticationError, errors.PermissionDeniedError):
            raise Unavailable(
                f"{self.repo} is private or gated. Get access at {self.endpoint}/models/"
                f"{self.repo} and set {self.token_variable}."
            ) from None
        except (OSError, errors.HubError) as error:
            raise self._failed(error) from None

    def _not_found(self, revision: str | None) -> NotFound:
        return NotFound(
            f"{super()._not_found(revision)} A model's name on ModelScope may differ. For Hugging "
            "Face, name it huggingface:owner/repo."
        )
