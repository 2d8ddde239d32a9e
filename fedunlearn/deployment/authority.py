"""A deployment's own certificate authority, and the server's certificate."""

import ipaddress
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedunlearn.errors import Refused
from fedunlearn.storage import disk

AUTHORITY, AUTHORITY_KEY, CERTIFICATE, KEY = "ca.crt", "ca.key", "server.crt", "server.key"
AUTHORITY_DAYS, SERVER_DAYS = 3650, 825
"""Apple's systems refuse a server's certificate that lasts any longer."""
LOOPBACK = ("127.0.0.1", "localhost")
"""Always among the names, for the server's own programs."""


def create(folder: Path) -> None:
    key, name = ec.generate_private_key(ec.SECP256R1()), _named("FedUnlearn deployment authority")
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # signs certificates and CRLs
    certificate = (
        _builder(name, name, key, AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .sign(key, hashes.SHA256())
    )
    _save(certificate, key, folder / AUTHORITY, folder / AUTHORITY_KEY)


def certify_server(folder: Path, hosts: Sequence[str]) -> datetime:
    """Give the server a new key and certificate, and return when that expires. Sites need nothing new."""
    if not (folder / AUTHORITY_KEY).is_file():
        raise Refused(f"signing a certificate needs the authority's key. Put it back as {folder / AUTHORITY_KEY}.")
    signer = load_pem_private_key((folder / AUTHORITY_KEY).read_bytes(), None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    issuer = x509.load_pem_x509_certificate((folder / AUTHORITY).read_bytes()).subject
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _builder(_named("FedUnlearn server"), issuer, key, SERVER_DAYS)
        .add_extension(x509.SubjectAlternativeName(map(host_name, dict.fromkeys([*hosts, *LOOPBACK]))), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
        .sign(signer, hashes.SHA256())
    )
    _save(certificate, key, folder / CERTIFICATE, folder / KEY)
    return certificate.not_valid_after_utc


def time_left(folder: Path) -> timedelta:
    certificate = x509.load_pem_x509_certificate((folder / CERTIFICATE).read_bytes())
    return certificate.not_valid_after_utc - datetime.now(UTC)


def host_name(host: str) -> x509.GeneralName:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if re.fullmatch(r"[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*", host):
            return x509.DNSName(host)
    else:
        if not address.is_unspecified:
            return x509.IPAddress(address)
    raise Refused(
        f'"{host}" is not a name or address at which sites can reach the server. '
        'Give one such as "fl.example.org" or "10.0.0.5", with no scheme or port.'
    )


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    start = datetime.now(UTC) - timedelta(days=1)  # a site's clock may be behind
    serial, end = x509.random_serial_number(), start + timedelta(days=days)
    draft = x509.CertificateBuilder(issuer, subject, key.public_key(), serial, start, end)
    return draft.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _save(certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey, path: Path, key_path: Path) -> None:
    disk.write(key_path, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    disk.write(path, certificate.public_bytes(Encoding.PEM))
