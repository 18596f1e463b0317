"""Certificates that `thinwire certs` did not make: what works, and a true reason for what does not."""

from datetime import UTC, datetime, timedelta
from functools import partial
from ipaddress import ip_address

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from loopback import HOST

from thinwire import InputError

PEM = serialization.Encoding.PEM
KEYS = {
    "P-256": partial(ec.generate_private_key, ec.SECP256R1()),
    "P-384": partial(ec.generate_private_key, ec.SECP384R1()),
    "P-521": partial(ec.generate_private_key, ec.SECP521R1()),
    "secp256k1": partial(ec.generate_private_key, ec.SECP256K1()),
    "Ed25519": ed25519.Ed25519PrivateKey.generate,
    "Ed448": ed448.Ed448PrivateKey.generate,
    "RSA": partial(rsa.generate_private_key, 65537, 2048),
    "short RSA": partial(rsa.generate_private_key, 65537, 1024),
}
AUTHORITY, LEAF = x509.BasicConstraints(True, None), x509.SubjectAlternativeName([x509.IPAddress(ip_address(HOST))])


def issue(name, parent=None, extension=LEAF, kind="P-256", days=1):
    """A key and its certificate, which has no extended key usage."""
    key, subject, now = KEYS[kind](), x509.Name.from_rfc4514_string(f"CN={name},O=Trust"), datetime.now(UTC)
    signer, issuer = (parent[0], parent[1].subject) if parent else (key, subject)
    period = now - timedelta(days=9), now + timedelta(days=days)
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *period)
    digest = hashes.SHA256() if isinstance(signer, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey) else None
    return key, builder.add_extension(extension, extension is AUTHORITY).sign(signer, digest)


@pytest.fixture
def folder(tmp_path_factory):
    def write(trusted, *chain):
        path = tmp_path_factory.mktemp("own")
        (path / "ca.pem").write_bytes(trusted[1].public_bytes(PEM))
        (path / "cert.pem").write_bytes(b"".join(certificate.public_bytes(PEM) for _, certificate in chain))
        key = chain[0][0].private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        (path / "key.pem").write_bytes(key)
        return path

    return write


@pytest.mark.parametrize(("authority", "own"), [("RSA", "RSA"), ("P-521", "P-384"), ("Ed25519", "P-256")])
def test_an_organisations_own_authority_works(consortium, shards, folder, caplog, authority, own):
    root = issue("root", None, AUTHORITY, authority)
    middle = issue("middle", root, AUTHORITY, authority)
    hub, site = (folder(root, issue(name, middle, kind=own), middle) for name in ("hub", "St Mary's"))
    served = consortium.serve(shards[0], ["St Mary's"], certs=hub, l2=0.1)
    with pytest.raises(InputError, match="valid only from"):
        consortium.join("", shards[1], certs=folder(root, issue("old", middle, days=-1), middle)).result(15)
    np.testing.assert_array_equal(consortium.join("", shards[1], certs=site).result(60).coef, served.result(60).coef)
    assert "lacks" not in caplog.text


@pytest.mark.parametrize("kind", ["P-521", "Ed25519", "Ed448", "secp256k1", "short RSA"])
def test_a_key_that_cannot_be_used_is_named_at_either_end(consortium, shards, folder, kind):
    root = issue("root", None, AUTHORITY)
    certs = folder(root, issue("a", root, kind=kind))
    for future in consortium.serve(certs=certs), consortium.join("a", shards[0], certs=certs):
        with pytest.raises(InputError, match=r"the key of cert\.pem .* P-256 or P-384"):
            future.result(15)


def test_an_authoritys_key_that_cannot_be_used_is_named(consortium, folder):
    root = issue("root", None, AUTHORITY, "Ed448")
    with pytest.raises(InputError, match="an authority's key"):
        consortium.serve(certs=folder(root, issue("hub", root))).result(15)


def test_a_site_is_told_of_its_missing_intermediate_certificate(consortium, shards, folder):
    root = issue("root", None, AUTHORITY)
    middle = issue("middle", root, AUTHORITY)
    own, served = issue("a", middle), consortium.serve(None, 1, certs=folder(root, issue("hub", root)), l2=0.1)
    with pytest.raises(InputError, match=r"CN=middle.*intermediate.*append"):
        consortium.join("a", shards[0], certs=folder(root, own)).result(30)
    assert consortium.join("a", shards[0], certs=folder(root, own, middle)).result(60).converged
    assert served.result(60).converged


def test_both_ends_are_told_of_the_coordinators_missing_intermediate_certificate(consortium, shards, folder, caplog):
    root = issue("root", None, AUTHORITY)
    middle = issue("middle", root, AUTHORITY)
    own, served = issue("a", root), consortium.serve(None, 1, certs=folder(root, issue("hub", middle)), l2=0.1)
    with pytest.raises(InputError, match=r"coordinator's cert\.pem lacks an intermediate"):
        consortium.join("a", shards[0], certs=folder(root, own)).result(30)
    assert "sites may refuse" in caplog.text and "CN=middle" in caplog.text
    assert consortium.join("a", shards[0], certs=folder(middle, own)).result(60).converged  # it trusts the signer
    assert served.result(60).converged
