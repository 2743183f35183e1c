"""Compresses chunks as LZ4 blocks. Zstandard would store less, but its decompression dominated a restore."""

from cramjam import lz4

# A chunk that compresses to more than this fraction is not worth decompressing.
MAX_COMPRESSED_FRACTION = 0.9


def compress_chunk(content: bytes | memoryview) -> bytes:
    """Return the bytes to store, which are shorter than `content` only if they are compressed."""
    compressed = lz4.compress_block(content, store_size=False)
    return bytes(compressed if len(compressed) < len(content) * MAX_COMPRESSED_FRACTION else content)


def decompress_chunk(stored_content: bytes, size_bytes: int) -> bytes:
    if len(stored_content) == size_bytes:
        return stored_content
    lz4.decompress_block_into(stored_content, content := bytearray(size_bytes), size_bytes)
    return bytes(content)
