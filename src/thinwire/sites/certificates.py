"""A private authority, and a certificate folder for the coordinator and for each site."""

import ipaddress
import os
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from thinwire._utils.errors import InputError, MessageError, require
from thinwire._utils.storage import AnyPath, write_atomically
from thinwire._utils.text import comma_separated
from thinwire.network.masks import public_key
from thinwire.network.remote.identity import COORDINATOR, KEY_NAME, fingerprint, lasting_secret, named_key
from thinwire.network.remote.tls import AUTHORITY, CERTIFICATE, KEY, REQUEST, SITES, has_usable_key

SITE_NAME = re.compile(r"\w([\w.-]*\w)?")
HOST_NAME = re.compile(r"[\w-]+(\.[\w-]+)*", re.ASCII)
MAX_NAME_BYTES = 64  # of a certificate's common name
MAX_REQUEST = 2**16  # bytes
MAX_DAYS = 36_500
CLOCK_SLACK = timedelta(days=1)


def make_certificates(
    folder: AnyPath,
    host: str | Sequence[str],
    sites: str | Sequence[str] = (),
    days: int = 365,
    requests: Sequence[AnyPath] = (),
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
        The names of the sites whose keys are made here.
    days : int, default=365
        How long the certificates last.
    requests : sequence of path
        The signing requests of sites that have made their own keys, by `request_certificate`. Such a site's folder gets
        no key: it copies the two files beside its own.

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
    hosts, made = [_host(x509, name) for name in split_names(host)], split_names(sites)
    asked = [
        _read_request(x509, Path(path))
        for path in ([requests] if isinstance(requests, str | os.PathLike) else requests)
    ]
    names = [*made, *(name for name, _, _ in asked)]
    if not (hosts and names):
        raise InputError("certificates need the coordinator's host and at least one site's name")
    if not (isinstance(days, int) and 1 <= days <= MAX_DAYS):
        raise InputError(f"certificates last from 1 to {MAX_DAYS:,} days, not {days}")
    _check_names(names)
    folders = {name: Path(folder, name) for name in (COORDINATOR, *names)}
    if taken := [path for path in folders.values() if os.path.lexists(path)]:
        raise InputError(f"{taken[0]} exists already, and keys are never overwritten; choose another folder")

    authority, keys = _Authority(x509, days), {name: _new_key() for name in (COORDINATOR, *made)}
    server = [x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]), x509.SubjectAlternativeName(hosts)]
    client = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.CLIENT_AUTH])
    issued = {COORDINATOR: authority.issue(COORDINATOR, keys[COORDINATOR].public_key(), server)}
    for name, key, lasting in [*((name, keys[name].public_key(), _lasting(keys[name])) for name in made), *asked]:
        issued[name] = authority.issue(name, key, [client, *_naming(x509, lasting)])
    for name, path in folders.items():
        files = {AUTHORITY: authority.certificate, CERTIFICATE: issued[name]}
        files |= {KEY: _key_pem(keys[name])} if name in keys else {}
        _write(path, files | ({SITES: b"".join(map(issued.__getitem__, names))} if name == COORDINATOR else {}))
    return folders


def request_certificate(folder: AnyPath, name: str) -> str:
    """Make a site's key where it will stay, and a signing request for whoever makes the certificates.

    Parameters
    ----------
    folder : path
        The site's certificate folder, which gets ``key.pem`` and ``request.pem``. Nothing is overwritten.
    name : str
        The site's name.

    Returns
    -------
    str
        The key's fingerprint, by which other sites can recognise it.

    Examples
    --------
    >>> import tempfile, thinwire.sites
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fingerprint = thinwire.sites.request_certificate(f"{folder}/own", "north")
    ...     list(thinwire.make_certificates(folder, "127.0.0.1", requests=[f"{folder}/own/request.pem"]))
    ['coordinator', 'north']
    """
    x509 = require("cryptography.x509", "sites")
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.serialization import Encoding

    _check_names([name])
    if taken := [path for path in (Path(folder, KEY), Path(folder, REQUEST)) if os.path.lexists(path)]:
        raise InputError(f"{taken[0]} exists already, and keys are never overwritten; choose another folder")
    key, builder = _new_key(), x509.CertificateSigningRequestBuilder(_subject(x509, name))
    request = builder.add_extension(*_naming(x509, _lasting(key)), False).sign(key, SHA256())
    _write(Path(folder), {KEY: _key_pem(key), REQUEST: request.public_bytes(Encoding.PEM)})
    return fingerprint(key.public_key())


def _read_request(x509: Any, path: Path) -> tuple[str, Any, bytes]:
    """The name, the key and the lasting key. Nothing else that a request asks for is granted."""
    from cryptography.exceptions import UnsupportedAlgorithm

    try:
        request = x509.load_pem_x509_csr(path.read_bytes() if path.stat().st_size < MAX_REQUEST else b"")
        (name,) = (each.value for each in request.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME))
        if not (request.is_signature_valid and has_usable_key(request, is_authority=False)):
            raise ValueError("its signature or its kind of key is wrong")
        return name, request.public_key(), named_key(request)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, MessageError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension) as error:
        raise InputError(f"{path} is not a sound signing request, as `thinwire certs --request` makes them") from error


def _write(folder: Path, files: dict[str, bytes]) -> None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from error
    for name, content in files.items():
        write_atomically(folder / name, content, 0o600 if name == KEY else 0o644)


def _new_key() -> Any:
    from cryptography.hazmat.primitives.asymmetric import ec

    return ec.generate_private_key(ec.SECP256R1())


def _key_pem(key: Any) -> bytes:
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    return bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))


def _lasting(key: Any) -> bytes:
    return public_key(lasting_secret(key))


def _naming(x509: Any, lasting: bytes) -> list[Any]:
    """The extension by which a certificate names its holder's key for masks and files, if that is known."""
    return [x509.SubjectAlternativeName([x509.UniformResourceIdentifier(KEY_NAME + lasting.hex())])] * bool(lasting)


def _subject(x509: Any, name: str) -> Any:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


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
        self._x509, self._days = x509, days
        self._key, self._name = _new_key(), f"thinwire authority {os.urandom(4).hex()}"
        self.certificate = self.issue(self._name, self._key.public_key(), [], is_authority=True)

    def issue(self, name: str, key: Any, extensions: list[Any], is_authority: bool = False) -> bytes:
        """A certificate for a public key, as PEM."""
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.serialization import Encoding

        x509, now = self._x509, datetime.now(UTC)
        issuer, subject = _subject(x509, self._name), _subject(x509, name)
        first, last = now - CLOCK_SLACK, now + timedelta(days=self._days)
        builder = x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number(), first, last)
        unused = ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement", "crl_sign")
        uses = dict.fromkeys((*unused, "encipher_only", "decipher_only"), False)
        builder = builder.add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        builder = builder.add_extension(x509.KeyUsage(not is_authority, key_cert_sign=is_authority, **uses), True)
        own_key = x509.SubjectKeyIdentifier.from_public_key(key)
        issuer_key = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        for extension in (own_key, issuer_key, *extensions):
            builder = builder.add_extension(extension, False)
        return bytes(builder.sign(self._key, SHA256()).public_bytes(Encoding.PEM))
