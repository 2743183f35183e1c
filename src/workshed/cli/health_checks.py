"""The checks of `workshed doctor`: the settings, the data directory, the sandbox backend and retention."""

import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from msgspec.structs import replace
from sqlalchemy.exc import SQLAlchemyError

from workshed.containers.files.paths import ContainerPaths
from workshed.data_directory import DataDirectory
from workshed.sandbox.base import IsolationError
from workshed.sandbox.health_checks import MAX_PROCESSES, OWNER, CheckResult, check_backend
from workshed.sandbox.image import rootfs
from workshed.sandbox.settings import SandboxSettingsError
from workshed.server.bootstrap import open_sandbox_backend
from workshed.settings import Settings
from workshed.store.engines import create_database_engine
from workshed.store.retention import count_marked


async def run_checks(settings: Settings) -> list[CheckResult]:
    directory = DataDirectory(settings.data_dir)
    try:
        rootfs.validate_settings(settings.sandbox, directory.path)
        directory.create()
        tempfile.TemporaryFile(dir=directory.path).close()
    except SandboxSettingsError as error:
        return [CheckResult("settings", "FAILED", str(error))]
    except OSError as error:
        detail = f"{directory.path} cannot be used: {error}. Choose another --data-dir."
        return [CheckResult("data folder", "FAILED", detail)]
    try:
        results = await _check_sandbox(settings)
    except IsolationError as error:
        results = [CheckResult("sandbox", "FAILED", error.message)]
    except OSError as error:
        results = [CheckResult("sandbox", "FAILED", f"The sandbox did not start: {error}")]
    return [CheckResult("data folder", "ok", str(directory.path)), *results, *_check_retention(settings)]


async def _check_sandbox(settings: Settings) -> list[CheckResult]:
    # With an explicit `cache_dir`, the backend deletes no cached toolkit, which a running server may be using.
    sandbox_settings = replace(settings.sandbox, max_processes=MAX_PROCESSES)
    backend = open_sandbox_backend(replace(settings, sandbox=sandbox_settings, cache_dir=settings.cache_directory))
    async with AsyncExitStack() as stack:
        stack.push_async_callback(backend.close)
        root = Path(tempfile.mkdtemp(prefix="doctor-", dir=settings.data_dir))
        paths = ContainerPaths(root, backend.get_host_uid(OWNER))
        stack.callback(paths.remove_directories)
        paths.create_directories()
        results = await check_backend(backend, paths.list_mounts())
    disk_detail = f"A watchdog is set to stop a container at {settings.containers.max_disk_mib} MiB (not tested here)."
    return [*results, CheckResult("disk", "best effort", disk_detail)]


def _check_retention(settings: Settings) -> list[CheckResult]:
    """Report what retention has marked. The database is neither created nor migrated."""
    location = settings.database or DataDirectory(settings.data_dir).database
    if isinstance(location, Path) and not location.exists():
        return []
    try:
        engine = create_database_engine(location)
        with engine.connect() as connection:
            counts = count_marked(connection)
        engine.dispose()
    except (ImportError, SQLAlchemyError) as error:
        return [CheckResult("retention", "note", f"The marks cannot be read: {getattr(error, 'orig', error)}")]
    if not any(counts.values()):
        return [CheckResult("retention", "ok", "Nothing is marked for deletion.")]
    summary = ", ".join(f"{kind}: {count}" for kind, count in counts.items())
    advice = "If that is unexpected, check the clock, [retention] and containers.delete_after_seconds."
    return [CheckResult("retention", "note", f"Marked for deletion within 7 days unless used: {summary}.\n{advice}")]
