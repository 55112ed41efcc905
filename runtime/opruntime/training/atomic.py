"""Replaces a file so that a kill, a crash or a full disk leaves either the old one or the new one, whole."""

import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

Writer = Callable[[BinaryIO], None]


def file_to_replace(path: str) -> str:
    """Where `path` leads, so that a link stays a link. A rename would put a file in place of a device or a pipe."""
    target = os.path.realpath(path)
    if os.path.isdir(target) or not os.path.basename(path):
        raise IsADirectoryError(f"cannot save to {path!r}: it names a folder, not a file")
    if os.path.exists(target) and not os.path.isfile(target):
        raise OSError(f"cannot save to {path!r}: it is not a regular file")
    return target


def write_atomically(path: str, write: Writer) -> None:
    target = file_to_replace(path)
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".opruntime-{secrets.token_hex(8)}.tmp")
    try:
        if not _write_then_name(temporary, write):
            with open(temporary, "xb") as file:
                _write_to_disk(file, write)
        with suppress(OSError):  # there is no old file, or the file system keeps no permissions
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)
    _sync_folder(folder)


def _write_to_disk(file: BinaryIO, write: Writer) -> None:
    write(file)
    file.flush()
    os.fsync(file.fileno())


def _write_then_name(path: str, write: Writer) -> bool:
    """Linux can write a file that has no name yet, of which a kill leaves nothing. False where that cannot be done."""
    try:
        descriptor = os.open(os.path.dirname(path), os.O_TMPFILE | os.O_WRONLY, 0o666)
    except (AttributeError, OSError):
        return False
    with open(descriptor, "wb") as file:
        _write_to_disk(file, write)
        try:
            # Python follows the link only if it is given a folder, which an absolute path then ignores.
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
        except OSError:
            return False
    return True


def _sync_folder(folder: str) -> None:
    """Make the new name outlast a power cut, on the systems that allow it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
