"""A site's key, in the OpenSSH format that a SuperNode reads. It is the site's identity."""

from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
    load_ssh_public_key,
)

from fedunlearn.errors import Refused

KEYGEN_HINT = "`ssh-keygen -t ecdsa -b 384 -N '' -f node.key` makes node.key and node.key.pub."


def generate() -> tuple[bytes, str]:
    """Make a key, and return the contents of its private file and its public key."""
    key = ec.generate_private_key(ec.SECP384R1())
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()), _text(key.public_key())


def canonical(public: str) -> str:
    """Spell a public key in one way, without any comment, so that equal keys are equal text."""
    try:
        return _text(load_ssh_public_key(public.strip().encode()))
    except UnsupportedAlgorithm as error:
        raise ValueError(str(error)) from None


def read_public(path: Path) -> str:
    try:
        return canonical(_read(path).decode())
    except ValueError:
        raise Refused(f"{path} is not an OpenSSH ECDSA public key. {KEYGEN_HINT}") from None


def public_of(path: Path) -> str:
    try:
        return _text(load_ssh_private_key(_read(path), None).public_key())
    except ValueError, TypeError, UnsupportedAlgorithm:
        raise Refused(f"{path} is not an OpenSSH ECDSA private key without a passphrase. {KEYGEN_HINT}") from None


def as_pem(public: str) -> bytes:
    """Convert a public key to PEM, which is how Flower spells it."""
    return load_ssh_public_key(public.encode()).public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def _text(key: object) -> str:
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("Flower takes only ECDSA keys")
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def _read(path: Path) -> bytes:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace").encode()
    except OSError as error:
        raise Refused(f"cannot read the key {path}: {error.strerror}.") from None
