"""A site's `site.toml`."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedcond.errors import InputError
from fedcond_app.client.site_config import Site
from fedcond_app.config.base import inline_toml, read_toml, validated
from fedcond_app.storage.files import FORMAT


class SiteFile(BaseModel, extra="forbid"):
    format: int
    server: str
    port: int
    node: dict[str, Any]
    policy: dict[str, Any] = {}

    def node_config(self, folder: Path) -> dict[str, Any]:
        """Return it as Flower takes it: flat, and with absolute paths."""
        node = self.node | ({"policy": self.policy} if self.policy else {})
        paths = {
            k: str(folder / Path(str(node[k])).expanduser()) for k in ("data", "state") if k in node
        }
        return {
            k: inline_toml(v) if isinstance(v, list | dict) else v for k, v in node.items()
        } | paths


def read_site(folder: Path) -> tuple[SiteFile, Site]:
    config = validated(SiteFile, read_toml(folder / "site.toml"), "site.toml")
    if config.format > FORMAT:
        raise InputError(f"{folder / 'site.toml'} has format {config.format}: update fedcond")
    if not (site := Site(config.node_config(folder.absolute()))).data.exists():
        raise InputError(f"there is no {site.data}: put this site's data there, or edit site.toml")
    return config, site
