"""Backup and restore of a single machine's data directory.

- `create` and `restore` implement the two commands.
- `format` defines the archive, which `writer` writes and `reader` verifies and extracts.
- `session` keeps a running server from changing the files that a backup has yet to read.
"""
