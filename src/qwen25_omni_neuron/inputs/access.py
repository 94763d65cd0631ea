"""Says which folders and hosts a request's media may come from."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Access:
    """Where items may be read from. None allows everything, and an empty tuple nothing."""

    folders: tuple[str | Path, ...] | None = None
    hosts: tuple[str, ...] | None = None  # each "name", for any port, or "name:port"
    downloaded: Mapping[str, Path] = field(default_factory=dict)  # URLs that have been fetched already

    def allows_file(self, path: str | Path) -> bool:
        """Whether the file is in an allowed folder, once links are resolved."""
        if self.folders is None:
            return True
        return any(real_path(path).is_relative_to(real_path(folder)) for folder in self.folders)

    def allows_url(self, url: str) -> bool:
        """Whether the URL's host and port are allowed."""
        if self.hosts is None:
            return True
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        allowed = (urlsplit(f"//{host}") for host in self.hosts)
        return any(host.hostname == parts.hostname and host.port in (None, port) for host in allowed)


def real_path(path: str | Path) -> Path:
    """Expands `~` and follows links."""
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (Path's raises for unknown users)
