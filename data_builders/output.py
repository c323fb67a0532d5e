"""Outputs that other users cannot read, and that appear only once they are whole."""

import fcntl
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

BUILDING, EXPORTING = ".building-", ".exporting-"
"""The prefixes of the staging folders of a build and of an export."""
_LOCK = ".lock"


def close_new_files_to_others() -> None:
    """Add others to the umask of this process and of those that it starts. The group keeps what the user gives it."""
    os.umask(os.umask(0o077) | stat.S_IRWXO)


def close_to_others(*paths: Path) -> None:
    """Take away others' access, which an older file has, or which a folder's default ACL gives despite the umask."""
    for path in paths:
        if (mode := stat.S_IMODE(path.stat().st_mode)) & stat.S_IRWXO:
            try:
                path.chmod(mode & ~stat.S_IRWXO)
            except OSError as error:  # It has another owner, or its file system has no permissions.
                print(f"Warning: {path} cannot be closed to other users: {error.strerror}.", file=sys.stderr)


def clear_abandoned(parent: Path, prefix: str) -> None:
    """Remove the staging folders that killed commands have left. A running command holds the lock of its own."""
    for folder in parent.glob(f"{prefix}*"):
        if not folder.is_symlink():
            with suppress(OSError):
                with (folder / _LOCK).open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder, ignore_errors=True)
                folder.rmdir()  # NFS keeps an open file, and so its folder.


@contextmanager
def staging_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a new folder in `parent`, from which finished files are moved into place. The rest is removed."""
    parent.mkdir(parents=True, exist_ok=True)
    clear_abandoned(parent, prefix)
    while True:  # Until it is locked, another command may take the folder for an abandoned one.
        with tempfile.TemporaryDirectory(dir=parent, prefix=prefix, ignore_cleanup_errors=True) as folder:
            try:
                lock = Path(folder, _LOCK).open("a")  # noqa: SIM115
            except FileNotFoundError:
                continue
            with lock:
                with suppress(OSError):  # Where there are no locks, `clear_abandoned` removes nothing.
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if Path(folder, _LOCK).exists():
                    yield Path(folder)
                    return
