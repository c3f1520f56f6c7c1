"""Which proxy a URL goes through, and the pool of connections that goes that way."""

import urllib.request
from contextlib import suppress
from importlib.util import find_spec
from ipaddress import ip_address, ip_network
from typing import Any

import urllib3
from urllib3.util import Url

from spillq import ConfigError
from spillq.http._urls import basic_auth, checked_url, credentials_in

_SOCKS = ("socks4", "socks4a", "socks5", "socks5h")


def proxy_from_environment(url: Url) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme or "") or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.netloc or ""):
        return None
    for exempt in proxies.get("no", "").split(","):
        with suppress(ValueError):  # one of the two is a name
            if ip_address((url.host or "").strip("[]")) in ip_network(exempt.strip(), strict=False):
                return None
    return proxy if "://" in proxy else f"http://{proxy}"


def checked_proxy(proxy: str) -> Url:
    via = checked_url("the proxy", proxy, _SOCKS)
    if via.scheme in _SOCKS and not find_spec("socks"):
        raise ConfigError("the proxy is a SOCKS one, which needs a package: pip install PySocks")
    return via


def pool_through(proxy: str | None, **options: Any) -> urllib3.PoolManager:
    if not proxy:
        return urllib3.PoolManager(**options)
    via = checked_proxy(proxy)
    address = via._replace(auth=None).url
    if via.scheme not in _SOCKS:
        return urllib3.ProxyManager(address, proxy_headers=basic_auth("proxy-authorization", via), **options)
    from urllib3.contrib.socks import SOCKSProxyManager

    user, password = (part.decode(errors="replace") or None for part in credentials_in(via))
    return SOCKSProxyManager(address, user, password, **options)
