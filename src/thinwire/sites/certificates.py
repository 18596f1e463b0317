"""A private authority, and a certificate folder for the coordinator and for each site."""

import ipaddress
import os
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from thinwire._utils.errors import InputError, require
from thinwire._utils.storage import write_atomically
from thinwire._utils.text import comma_separated
from thinwire.network.remote.hub import COORDINATOR
from thinwire.network.remote.tls import AUTHORITY, CERTIFICATE, KEY

SITE_NAME = re.compile(r"\w([\w.-]*\w)?")
HOST_NAME = re.compile(r"[\w-]+(\.[\w-]+)*", re.ASCII)
MAX_NAME_BYTES = 64  # of a certificate's common name
MAX_DAYS = 36_500
CLOCK_SLACK = timedelta(days=1)


def make_certificates(
    folder: str | os.PathLike[str], host: str | Sequence[str], sites: str | Sequence[str], days: int = 365
) -> dict[str, Path]:
    """Make a certificate folder for the coordinator and one for each site.

    The authority's key is never stored, so nobody can add a site later. Nothing is overwritten.

    Parameters
    ----------
    folder : path
        Gets the folder ``coordinator``, and one named after each site.
    host : str or sequence of str
        The name or address that sites will dial, or several.
    sites : str or sequence of str
        The sites' names.
    days : int, default=365
        How long the certificates last.

    Returns
    -------
    dict
        The folders by name. Give each to its owner alone: its ``key.pem`` is the proof of identity.

    Examples
    --------
    >>> import tempfile, thinwire
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     list(thinwire.make_certificates(folder, host="127.0.0.1", sites=["north", "south"]))
    ['coordinator', 'north', 'south']
    """
    x509 = require("cryptography.x509", "sites")
    hosts, names = [_host(x509, name) for name in split_names(host)], split_names(sites)
    if not (hosts and names):
        raise InputError("certificates need the coordinator's host and at least one site's name")
    if not (isinstance(days, int) and 1 <= days <= MAX_DAYS):
        raise InputError(f"certificates last from 1 to {MAX_DAYS:,} days, not {days}")
    _check_names(names)
    folders = {name: Path(folder, name) for name in (COORDINATOR, *names)}
    if taken := [path for path in folders.values() if os.path.lexists(path)]:
        raise InputError(f"{taken[0]} exists already, and keys are never overwritten; choose another folder")

    authority = _Authority(x509, days)
    server = [x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]), x509.SubjectAlternativeName(hosts)]
    client = [x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.CLIENT_AUTH])]
    for name, path in folders.items():
        try:
            path.mkdir(0o700, parents=True)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from error
        for file, content in authority.issue(name, server if name == COORDINATOR else client).items():
            write_atomically(path / file, content, 0o600 if file == KEY else 0o644)
    return folders


def split_names(names: str | Sequence[str]) -> list[str]:
    return comma_separated(names) if isinstance(names, str) else comma_separated(*names)


def _check_names(names: list[str]) -> None:
    seen = {COORDINATOR}
    for name in names:
        if not SITE_NAME.fullmatch(name) or len(name.encode()) > MAX_NAME_BYTES:
            raise InputError(
                f"a site's name has up to {MAX_NAME_BYTES} letters, digits, '-', '_' and '.', not {name!r}"
            )
        if name.casefold() in seen:
            raise InputError(f"the name {name!r} is taken; each site needs its own, and not '{COORDINATOR}'")
        seen.add(name.casefold())
    if len(names) == 1 and names[0].isdecimal():
        raise InputError(f"certificates need the sites' names, such as a,b,c, not their number, {names[0]}")


def _host(x509: Any, host: str) -> Any:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        address = None
    if address.is_unspecified if address else not HOST_NAME.fullmatch(host):
        raise InputError(f"the host is the name or address that sites will dial, without a port, not {host!r}")
    return x509.IPAddress(address) if address else x509.DNSName(host.lower())


class _Authority:
    def __init__(self, x509: Any, days: int) -> None:
        from cryptography.hazmat.primitives.asymmetric import ec

        self._x509, self._days = x509, days
        self._new_key = lambda: ec.generate_private_key(ec.SECP256R1())
        self._key, self._name = self._new_key(), f"thinwire authority {os.urandom(4).hex()}"
        self._certificate = self._sign(self._name, self._key, [])

    def issue(self, name: str, extensions: list[Any]) -> dict[str, bytes]:
        """The contents of a certificate folder."""
        from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

        key = self._new_key()
        return {
            AUTHORITY: self._certificate.public_bytes(Encoding.PEM),
            CERTIFICATE: self._sign(name, key, extensions).public_bytes(Encoding.PEM),
            KEY: key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        }

    def _sign(self, name: str, key: Any, extensions: list[Any]) -> Any:
        from cryptography.hazmat.primitives.hashes import SHA256

        x509, now, is_authority = self._x509, datetime.now(UTC), key is self._key
        issuer, subject = (x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, n)]) for n in (self._name, name))
        first, last = now - CLOCK_SLACK, now + timedelta(days=self._days)
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), first, last)
        unused = ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement", "crl_sign")
        uses = dict.fromkeys((*unused, "encipher_only", "decipher_only"), False)
        builder = builder.add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        builder = builder.add_extension(x509.KeyUsage(not is_authority, key_cert_sign=is_authority, **uses), True)
        own_key = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        issuer_key = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        for extension in (own_key, issuer_key, *extensions):
            builder = builder.add_extension(extension, False)
        return builder.sign(self._key, SHA256())
