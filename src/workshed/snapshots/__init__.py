"""The snapshot store: Merkle trees of directories, over content-addressed chunks that belong to one project.

- `store`: the entry point. `working_copy` captures and restores one container's directories.
- `manifest` and `compression`: the format of the objects. `encoder` builds them, `writer` stores them in the database
  or in `packs`, and `reader` reads them.
- `scanner` and `restorer` walk the directories, through `filesystem`. `change_cache` and `open_files` tell the scanner
  what it can skip.
- `collector` deletes what has no reference, and `eviction` releases references to stay within the limits.
- `steps`: runs a walk on threads, and its queries on the event loop.
"""
