"""The files of a container. Commands control the workspace, so nothing in it is trusted.

- `service`: `ContainerFiles`, which lists, reads, adds, deletes and retains files by id.
- `tree`: the workspace as one snapshot has it.
- `index`: the ids of files.
- `attribution`: which of several concurrent runs wrote a file.
- `sources`: the uploads and cited files that a request can attach.
- `paths`: the container's host directories, its mounts and its staging paths.
- `workspace`: symlink-safe access to `/mnt/data`.
- `disk_space`: free space and disk usage.
"""
