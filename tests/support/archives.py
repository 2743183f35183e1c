"""Builds and reads archives, and runs commands that inspect a container."""

import io
import json
import stat
import tarfile
import zipfile


def build_entry(name, content=b"", **fields):
    """Return a tar entry and its content. `fields` are attributes of `TarInfo`."""
    info = tarfile.TarInfo(name)
    info.size = len(content)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def build_symlink(name, target):
    return build_entry(name, type=tarfile.SYMTYPE, linkname=target)


def build_tar(*entries, compression="", **options):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{compression}", **options) as archive:
        for info, content in entries:
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def build_zip(files, modes=None):
    """Zip `files` by name. One without an entry in `modes` is stored as on Windows."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            info = zipfile.ZipInfo(name)
            # Windows sets only the archive attribute.
            info.create_system, info.external_attr = (3, modes[name] << 16) if name in (modes or {}) else (0, 0x20)
            archive.writestr(info, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def put_archive(server, container_id, archive, **options):
    return server.request("PUT", f"/v1/containers/{container_id}/archive", archive, **options)


def get_tree(server, container_id):
    """Return the workspace by path: a file's content, a symlink's target, or None for a directory."""
    return {path: content for path, (_, content) in get_tree_with_modes(server, container_id).items()}


def get_tree_with_modes(server, container_id):
    reply = server.request("GET", f"/v1/containers/{container_id}/archive")
    assert reply.status == 200, reply.body
    with tarfile.open(fileobj=io.BytesIO(reply.body)) as archive:
        return {
            info.name: (
                stat.S_IMODE(info.mode),
                archive.extractfile(info).read() if info.isfile() else info.linkname or None,
            )
            for info in archive
        }


def run_command(server, container_id, command):
    """Run `command`, assert that it succeeds, and return its stdout."""
    reply = server.request("POST", f"/v1/containers/{container_id}/exec", {"command": command})
    result = json.loads([line for line in reply.body.split(b"\n") if line.startswith(b"data: {")][-1][6:])
    assert result.get("exit_code") == 0, result
    return result["stdout"]
