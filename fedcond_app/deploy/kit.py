"""`fedcond deploy init`: a folder for the server and one for each site."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from fedcond.errors import InputError
from fedcond_app.config.base import inline_toml
from fedcond_app.deploy.keys import read_public_key, write_certificates, write_node_key
from fedcond_app.storage.files import read_json, write_bytes, write_json
from fedcond_app.storage.run_folder import require_free

CONNECTION = "federation"
_SITE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_HOST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9.-]*")
_FIRST_NODE_PORT = 9094

_START = """#!/bin/sh
# Keeps the {role} up. After a crash, Flower refuses the same key for about a minute.
cd "$(dirname "$0")" || exit 1
trap 'kill "$child" 2>/dev/null; wait "$child"; exit 0' INT TERM
while :; do
  fedcond deploy {role} . "$@" &
  child=$!
  wait "$child"
  status=$?
  [ "$status" = 2 ] && exit 2  # bad settings: trying again cannot help
  sleep 5
done
"""
_SITE_CONFIG = """# Relative paths start from this folder.
format = 1
server = "{address}"
port = {port}  # used on this machine only

[node]
"""


class ServerConfig(BaseModel):
    listen: str
    port: int
    link_port: int

    @classmethod
    def read(cls, folder: Path) -> "ServerConfig":
        if not (folder / "server.json").exists():
            raise InputError(f"{folder} is not the server folder that `fedcond deploy init` writes")
        return cls.model_validate(read_json(folder / "server.json"))


def write_kit(
    out: Path,
    sites: Sequence[str],
    host: str,
    server: ServerConfig,
    public_keys: Mapping[str, Path] | None = None,
    node_ports: Sequence[int] = (),
    nodes: Mapping[str, Mapping[str, str]] | None = None,
) -> None:
    """Sites in `public_keys` have made their own key, and get a folder without one."""
    own_keys = {name: read_public_key(path) for name, path in (public_keys or {}).items()}
    names = [*sites, *(name for name in own_keys if name not in sites)]
    _check(names, host, server)
    require_free(out)
    authority = write_certificates(out / "server", [host, "localhost", "127.0.0.1", "server"])
    write_json(out / "server" / "server.json", server.model_dump())
    write_flower_config(out / "server")
    write_bytes(out / "server" / "start.sh", _START.format(role="server").encode(), mode=0o755)
    for place, name in enumerate(names):
        folder = out / "sites" / name
        write_bytes(
            out / "server" / "keys" / f"{name}.pub", own_keys.get(name) or write_node_key(folder)
        )
        write_bytes(folder / "ca.crt", authority)
        config = _SITE_CONFIG.format(
            address=f"{host}:{server.port}",
            port=node_ports[place] if node_ports else _FIRST_NODE_PORT + place,
        )
        node = nodes[name] if nodes else {"name": name, "data": "data", "state": "state"}
        config += "".join(f"{key} = {inline_toml(value)}\n" for key, value in node.items())
        write_bytes(folder / "site.toml", config.encode())
        write_bytes(folder / "start.sh", _START.format(role="site").encode(), mode=0o755)
    write_bytes(out / "compose.yaml", _compose(names, server.port).encode())
    write_bytes(out / ".gitignore", b"*\n")


def write_flower_config(server: Path) -> Path:
    """Flower wants an absolute path here, so this is written again wherever the folder goes."""
    lines = (
        f"[superlink]\ndefault = {json.dumps(CONNECTION)}\n\n[superlink.{CONNECTION}]\n"
        f'address = "127.0.0.1:{ServerConfig.read(server).link_port}"\n'
        f"root-certificates = {json.dumps(str(server.absolute() / 'ca.crt'), ensure_ascii=False)}\n"
    )
    write_bytes(server / "flwr" / "config.toml", lines.encode())
    return server.absolute() / "flwr"


def _check(names: Sequence[str], host: str, server: ServerConfig) -> None:
    if not names:
        raise InputError("name at least one site in --sites")
    for name in names:
        if not _SITE_NAME.fullmatch(name):
            raise InputError(f"a site's name may hold letters, digits, _ . and -, not {name!r}")
    if len({name.casefold() for name in names}) < len(names):
        raise InputError("two sites have the same name")
    if not _HOST_NAME.fullmatch(host):
        raise InputError(f"--host must be a host name or an IPv4 address, not {host!r}")
    if server.port == server.link_port:
        raise InputError("--port and --link-port must differ")


def _compose(names: Sequence[str], port: int) -> str:
    def service(name: str, folder: str, arguments: list[str]) -> str:
        return (
            f"  {json.dumps(name)}:\n    <<: *common\n"
            f"    command: {json.dumps(['/work/start.sh', *arguments])}\n"
            f"    volumes: {json.dumps([f'./{folder}:/work'])}\n"
        )

    head = (
        "# The whole federation on one machine. On several, start one service on each.\n"
        "x-common: &common\n  image: fedcond\n  pull_policy: never\n  init: true\n"
        '  user: "${FEDCOND_USER:?set it to $$(id -u):$$(id -g), the owner of the keys}"\n'
        "  restart: unless-stopped\n\nservices:\n"
    )
    address = f"${{FEDCOND_SERVER:-server:{port}}}"
    sites = (service(f"site-{n}", f"sites/{n}", ["--server", address]) for n in names)
    server = service("server", "server", []) + f'    ports: ["{port}:{port}"]\n'
    return head + server + "".join(sites)
