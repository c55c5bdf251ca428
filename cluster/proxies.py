"""Keeping traffic that stays on this machine away from an HTTP proxy named in the environment."""

import os
from urllib.request import getproxies, proxy_bypass

LOOPBACK = ("127.0.0.1", "localhost", "::1")


def no_proxy() -> dict[str, str]:
    """The variables that exempt loopback from a proxy, as well as what the user exempts."""
    # gRPC reads no_grpc_proxy where that is set. Lower case wins over upper case everywhere.
    listed = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    own = {"no_proxy": listed, "no_grpc_proxy": os.environ.get("no_grpc_proxy", listed)}  # noqa: SIM112
    return {name: _with_loopback(hosts) for name, hosts in own.items()}


def proxies_loopback() -> bool:
    """Whether a program started from this shell would send its loopback requests to a proxy."""
    return bool({"http", "all"} & getproxies().keys()) and not proxy_bypass("127.0.0.1")


def _with_loopback(hosts: str) -> str:
    if hosts.strip() == "*":  # Means every host, but only when it stands alone.
        return hosts
    return ",".join(dict.fromkeys(filter(None, [*hosts.split(","), *LOOPBACK])))
