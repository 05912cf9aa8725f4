"""The host's view of a working folder. The model controls its contents, so no link is ever followed."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath

from .inside.usage import WORK

DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Folder:
    """Takes a descriptor of the working folder's parent, since code may remove the folder and make it again."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def close(self) -> None:
        os.close(self._descriptor)

    def read(self, path: str, max_bytes: int) -> bytes:
        with self._open(path, os.O_RDONLY) as descriptor, open(descriptor, "rb", closefd=False) as file:
            size = os.fstat(descriptor).st_size
            if size > max_bytes:  # A sparse file can be far larger than the disk limit.
                raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), path)
            return file.read(size)

    def write(self, path: str, content: bytes) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with self._open(path, flags) as descriptor, open(descriptor, "wb", closefd=False) as file:
            os.fchmod(descriptor, 0o644)  # A task must not depend on the umask.
            file.write(content)

    def paths(self) -> list[str]:
        return sorted(path for path, status in self._entries() if not stat.S_ISDIR(status.st_mode))

    def used_bytes(self) -> int:
        return sum(status.st_size for _, status in self._entries())

    def _entries(self) -> Iterator[tuple[str, os.stat_result]]:
        for parent, folders, files, descriptor in os.fwalk(dir_fd=self._descriptor):
            if parent == ".":
                folders[:], files = [name for name in folders if name == WORK], []
                continue
            for name in folders + files:
                with suppress(FileNotFoundError):
                    yield str(PurePosixPath(parent, name).relative_to(WORK)), os.lstat(name, dir_fd=descriptor)

    @contextmanager
    def _open(self, path: str, flags: int) -> Iterator[int]:
        parts = PurePosixPath(path).parts
        if not parts or path.startswith("/") or ".." in parts:
            raise PermissionError(errno.EACCES, "Not a relative path inside the working folder", path)
        opened = [os.dup(self._descriptor)]
        try:
            for name in (WORK, *parts[:-1]):
                if flags & os.O_CREAT:
                    with suppress(FileExistsError):
                        os.mkdir(name, 0o755, dir_fd=opened[-1])
                opened.append(os.open(name, DIRECTORY, dir_fd=opened[-1]))
            # Without O_NONBLOCK, a named pipe would hang the caller.
            opened.append(os.open(parts[-1], flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644, dir_fd=opened[-1]))
            if not stat.S_ISREG(os.fstat(opened[-1]).st_mode):
                raise OSError(errno.EINVAL, "Not a regular file", path)
            if flags & os.O_CREAT and (owner := os.fstat(self._descriptor)).st_uid != os.geteuid():
                for descriptor in opened[1:]:  # Root's sandboxes run as another user.
                    os.fchown(descriptor, owner.st_uid, owner.st_gid)
            yield opened[-1]
        finally:
            for descriptor in opened:
                os.close(descriptor)
