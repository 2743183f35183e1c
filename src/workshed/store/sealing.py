"""Authenticated encryption, for opaque state that clients send back and for secrets at rest."""

import base64
import hashlib
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

VERSION = "ws1."
NONCE_BYTES = 12


class InvalidSealError(Exception):
    """The token was altered, or sealed by another key, for another project or for another purpose."""


class Sealer:
    """Encrypts with AES-GCM. A token decrypts only for the project and purpose that it was sealed for."""

    def __init__(self, secret: str) -> None:
        self._key = hashlib.blake2b(secret.encode(), digest_size=32, person=b"seal").digest()
        self._digest_key = hashlib.blake2b(secret.encode(), digest_size=32, person=b"digest").digest()

    def seal(self, plaintext: bytes, project: str, purpose: str) -> str:
        nonce = os.urandom(NONCE_BYTES)
        ciphertext = self._cipher.encrypt(nonce, plaintext, f"{purpose}\0{project}".encode())
        return VERSION + base64.urlsafe_b64encode(nonce + ciphertext).decode()

    def unseal(self, token: str, project: str, purpose: str) -> bytes:
        from cryptography.exceptions import InvalidTag

        try:
            decoded = base64.b64decode(token.removeprefix(VERSION), b"-_", validate=True)
            return self._cipher.decrypt(decoded[:NONCE_BYTES], decoded[NONCE_BYTES:], f"{purpose}\0{project}".encode())
        except InvalidTag, ValueError:
            raise InvalidSealError from None

    def compute_digest(self, data: bytes) -> str:
        """Return a keyed hash, from which a secret in `data` cannot be guessed."""
        return hashlib.blake2b(data, digest_size=16, key=self._digest_key).hexdigest()

    @cached_property
    def _cipher(self) -> AESGCM:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return AESGCM(self._key)


def load_or_create_secret(path: Path, prefix: str = "") -> str:
    """Return the secret in `path`. If the file is missing, create it with a random secret that starts with `prefix`."""
    if not path.exists():
        write_private_file(path, f"{prefix}{os.urandom(24).hex()}")
    return path.read_text().strip()


def write_private_file(path: Path, line: str) -> None:
    """Write a file of one line and mode 600, atomically and durably."""
    temporary_path = path.with_suffix(f".{os.getpid()}.new")
    with open(temporary_path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(f"{line}\n")
        file.flush()
        os.fsync(file.fileno())
    temporary_path.rename(path)
