"""A host and port to listen on."""

import ipaddress
import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read `HOST:PORT`, `[::1]:PORT` or `:PORT`, which means every interface."""
        host, colon, port = text.strip().rpartition(":")
        if not (colon and port.isdecimal() and 0 < int(port) < 65536):
            raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:9400")
        return cls(host.strip("[]") or "0.0.0.0", int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def local(self) -> "Address":
        """Return the address at which a program on this host reaches the server."""
        return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), self.port)

    def as_seen(self, hostname: str) -> "Address":
        """Return the address at which a user's browser reaches the server."""
        return self if self == self.local else Address(hostname, self.port)


def web_address(text: str) -> str:
    """Validate a URL. The error does not repeat the text, which may be a secret."""
    url = text.strip()
    if re.search(r"""[\s"'“”<>{}\\]""", url):
        raise ValueError("a web address holds no space, quote or bracket")
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ValueError("it must start with http:// or https:// and a host")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
