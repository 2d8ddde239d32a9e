"""Signing receipts with Ed25519, and chaining each to the one before by its hash."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from fedunlearn.errors import Refused
from fedunlearn.storage import disk
from fedunlearn.storage.database import Database
from fedunlearn.storage.request import Request

FIRST = "0" * 64
"""The `previous` of a run's first receipt."""
PRIVATE_KEY, PUBLIC_KEY = "signing-key.pem", "public-key.pem"
KEY_VARIABLE = "FEDUNLEARN_SIGNING_KEY"


def canonical(receipt: Mapping[str, Any]) -> bytes:
    return json.dumps(receipt, sort_keys=True, separators=(",", ":")).encode()


def digest(receipt: Mapping[str, Any]) -> str:
    return hashlib.sha256(canonical(receipt)).hexdigest()


def head(database: Database) -> str:
    """Read the hash of the run's last receipt."""
    return database.fact("head") or FIRST


def sign(request: Request, previous: str, key: Ed25519PrivateKey) -> Request:
    chained = json.loads(request.but(previous=previous).model_dump_json())
    return Request.model_validate(chained | {"signature": key.sign(_signed_part(chained)).hex()})


def signed_by(receipt: Mapping[str, Any], key: Ed25519PublicKey) -> bool:
    return is_signature(str(receipt.get("signature")), _signed_part(receipt), key)


def is_signature(signature: str, data: bytes, key: Ed25519PublicKey) -> bool:
    try:
        key.verify(bytes.fromhex(signature), data)
    except InvalidSignature, ValueError:
        return False
    return True


def create_keys(folder: Path) -> None:
    """Make the run's key, unless the environment names one that exists."""
    path = _private_path(folder)
    if not path.exists():
        key = Ed25519PrivateKey.generate()
        disk.write(path, key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()))
    public = _read_private(path).public_key()
    disk.write(folder / PUBLIC_KEY, public.public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo))


def signing_key(folder: Path) -> Ed25519PrivateKey:
    path = _private_path(folder)
    key = _read_private(path)
    if key.public_key() != public_key(folder / PUBLIC_KEY):
        raise Refused(f"{path} is not the signing key of {folder}.")
    return key


def public_key(path: Path) -> Ed25519PublicKey:
    try:
        key = pem.load_pem_public_key(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refused(f"cannot read the public key {path}: {error}") from None
    if not isinstance(key, Ed25519PublicKey):
        raise Refused(f"{path} is not an Ed25519 public key.")
    return key


def _signed_part(receipt: Mapping[str, Any]) -> bytes:
    return canonical({name: value for name, value in receipt.items() if name != "signature"})


def _private_path(folder: Path) -> Path:
    own = folder / PRIVATE_KEY
    return own if own.exists() else Path(os.environ.get(KEY_VARIABLE) or own)


def _read_private(path: Path) -> Ed25519PrivateKey:
    try:
        key = pem.load_pem_private_key(path.read_bytes(), password=None)
    except (OSError, ValueError, TypeError) as error:
        raise Refused(
            f"cannot read the signing key {path}: {error}. If it is kept elsewhere, name it in {KEY_VARIABLE}."
        ) from None
    if not isinstance(key, Ed25519PrivateKey):
        raise Refused(f"{path} is not an Ed25519 private key.")
    return key
