"""The archive's format: a pax tar in one zstd frame with a checksum.

The manifest comes first, then the entries in pre-order. So an entry's depth and base name are enough to locate it.
"""

from compression import zstd

import msgspec

from workshed.settings import CONFIG_FILE

MANIFEST = "manifest.json"
DATABASE = "workshed.db"
# With `DATABASE`, all that is archived of the data directory. The rest is caches, and state of the running process.
SMALL_FILES = ("installation-id", "api-key", "secret-key", CONFIG_FILE)
BLOBS, CONTAINERS = "blobs", "containers"
TOP_LEVEL_NAMES = (DATABASE, *SMALL_FILES, BLOBS, CONTAINERS)

# A longer path is replaced by a number, since the paths of a deep tree grow with the square of its depth.
MAX_PATH_LENGTH = 2000
# The pax header of such an entry: its depth, a slash, and its base name.
LOCATION_HEADER = "WORKSHED.location"
# Without setuid and setgid, which would apply to whoever restores.
MODE_MASK = 0o1777
CHUNK_BYTES = 2**20
ZSTD_OPTIONS: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}


class Manifest(msgspec.Struct):
    """The archive's first entry."""

    # The database's revision.
    schema: str


class BackupError(Exception):
    """A backup or restore failed. The message is for the operator."""
