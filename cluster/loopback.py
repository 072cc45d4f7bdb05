"""The environment in which Ray contacts nothing but this machine. It must be set before Ray is imported.

By default Ray binds a routable address, and queries cloud metadata addresses even with usage
statistics off. An empty bootstrap file in HOME is what stops those queries.
"""

import site
from collections.abc import Mapping
from pathlib import Path

from actors import USERS_OWN

ADDRESS = "127.0.0.1"

_STAYS_LOCAL = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # 0 keeps the loopback address, on Linux too
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": f"http://{ADDRESS}:9/",
    _STAYS_LOCAL: "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working directory
}


def environment(base: Mapping[str, str], home: Path) -> dict[str, str]:
    """`home` is a private directory. Actors get the user's own HOME back."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    own = {USERS_OWN + name: base[name] for name in ("HOME", "OMP_NUM_THREADS") if name in base}
    # Python looks for a user's own packages under HOME, unless told where they are.
    packages = {"PYTHONUSERBASE": base.get("PYTHONUSERBASE") or site.getuserbase()}
    inherited = {name: value for name, value in base.items() if name != "RAY_ADDRESS"}
    return inherited | own | packages | _SETTINGS | {"HOME": str(home)}


def joining(base: Mapping[str, str], home: Path, address: str) -> dict[str, str]:
    """For a driver that joins a cluster. It keeps the user's token, and leaves loopback only if the cluster does."""
    joined = environment(base, home)
    if (token := Path(base.get("HOME", "/"), ".ray", "auth_token")).is_file():
        joined.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
    if address.rpartition(":")[0] not in (ADDRESS, "localhost") and _STAYS_LOCAL not in base:
        del joined[_STAYS_LOCAL]
    return joined | ({"RAY_ADDRESS": base["RAY_ADDRESS"]} if address == "auto" and "RAY_ADDRESS" in base else {})


def is_set(current: Mapping[str, str]) -> bool:
    bootstrap = Path(current.get("HOME", "/"), "ray_bootstrap_config.yaml")
    return _SETTINGS.items() <= current.items() and bootstrap.is_file()
