"""Where a server is: its URL as a user writes it, and the proxy on the way to it."""

import ipaddress
import urllib.request
from typing import NamedTuple

from yarl import URL

from servecheck.reference.errors import UsageError
from servecheck.reference.openai.quoting import KEY_VARIABLE

VERSION = "/v1"
COMPLETIONS, CHAT, MODELS = "/v1/completions", "/v1/chat/completions", "/v1/models"


class ServerAddress(NamedTuple):
    api: str
    """What OpenAI's SDK calls the base URL: `/completions` and the other endpoints follow it directly."""
    root: str
    """What `/health`, `/metrics` and other paths outside the API follow."""

    @classmethod
    def parse(cls, text: str) -> "ServerAddress":
        """Takes the URL of a server, of its API or of an endpoint, with or without `http://`.

        A URL without a path gets `/v1`. One with a path, such as `/v1beta/openai`, is the API's base as it stands.
        """
        try:
            url = URL(text.strip() if "://" in text else f"http://{text.strip()}")
            is_valid = url.scheme in ("http", "https") and url.host and url.port
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UsageError("the server's URL must have the form http://HOST:PORT")
        if url.user or url.password or url.query_string:
            raise UsageError(f"the server's URL must have no user, password or query; a key goes in {KEY_VARIABLE}")
        path, origin = url.raw_path.rstrip("/") or VERSION, str(url.origin())
        for endpoint in (CHAT, COMPLETIONS, MODELS):
            path = path.removesuffix(endpoint.removeprefix(VERSION))
        return cls(origin + path, origin + (path.removesuffix(VERSION) if path.endswith(VERSION) else ""))

    def __str__(self) -> str:
        """The shortest URL that `parse` reads as this address."""
        origin = str(URL(self.api).origin())
        return origin if self.api == origin + VERSION else self.api

    def url(self, path: str) -> str:
        """The full URL of a path. One that starts with `/v1/` belongs to the API."""
        return self.api + path.removeprefix(VERSION) if path.startswith(f"{VERSION}/") else self.root + path

    @property
    def is_loopback(self) -> bool:
        host = URL(self.api).host or ""
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host.rstrip(".").rpartition(".")[2] == "localhost"
        address = getattr(address, "ipv4_mapped", None) or address
        return address.is_loopback or address.is_unspecified

    @property
    def proxy(self) -> URL | None:
        """The proxy that HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY choose. Loopback is reached directly."""
        url, proxies = URL(self.api), {} if self.is_loopback else urllib.request.getproxies()
        chosen = proxies.get(url.scheme) or proxies.get("all")
        if not chosen or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
            return None
        try:
            proxy = URL(chosen if "://" in chosen else f"http://{chosen}")
            if proxy.scheme in ("http", "https") and proxy.host:
                return proxy
        except ValueError:
            pass
        variable = f"{url.scheme if url.scheme in proxies else 'all'}_proxy".upper()
        raise UsageError(f"{variable} must have the form http://HOST:PORT; NO_PROXY={url.host} goes without a proxy")
