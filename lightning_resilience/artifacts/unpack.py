"""Unpacks zip and tar archives, inside their folder and within a size."""

import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO, Any

from lightning_resilience.artifacts.errors import Rejected

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst")
# What an entry counts for at least, so that millions of empty ones are over the limit too.
_SMALLEST_ENTRY = 512
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    NotImplementedError,
    RuntimeError,
)
_UNTRUSTED = "Unpack it yourself if you trust it."


def is_web_page(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1024)
    return b"\0" not in start and start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<")


def refuse_web_page(path: Path, *, must_be_archive: bool) -> None:
    """A login or error page often comes with status 200, and must not stay in the cache under an archive's name."""
    if must_be_archive or path.name.lower().endswith(_ARCHIVE_SUFFIXES):
        if is_web_page(path):
            raise Rejected(
                "it is an HTML page, not an archive", "Use a direct link that needs no login or confirmation."
            )
        if not path.stat().st_size:
            raise Rejected("it is empty, not a zip or tar archive", "Check the file on the server.")


def unpack(archive: Path, folder: Path, limit: int) -> None:
    folder.mkdir()
    unpacker = _Unpacker(folder.resolve(), limit)
    try:
        if _is_tar(archive):  # first: a tar that ends in a zip file passes for a zip
            unpacker.from_tar(archive)
        elif zipfile.is_zipfile(archive):
            unpacker.from_zip(archive)
        else:
            raise Rejected("it is not a zip or tar archive", "Check the URL, or leave out extract=True.")
    except (*_DAMAGE, OSError) as error:
        if (
            isinstance(error, OSError)
            and error.errno is not None
            and not isinstance(error, FileExistsError | NotADirectoryError | IsADirectoryError)
        ):
            raise  # the disk's fault; a decompressor's errors have no number
        raise Rejected(f"the archive can't be unpacked ({error})", "Check the file on the server.") from error


def _is_tar(path: Path) -> bool:
    try:
        with tarfile.open(path) as archive:
            return next(iter(archive), None) is not None  # any file that begins with zeros passes for an empty tar
    except tarfile.ReadError:
        return False


class _StrictEntry(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error


class _Unpacker:
    """Writes an archive's members into one folder, and nowhere else."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._size = 0

    def from_zip(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            # zipfile reads no more than an entry declares, so the declared sizes can be trusted.
            targets = [self._admit(entry.filename, entry.file_size) for entry in archive.infolist()]
            for entry, target in zip(archive.infolist(), targets, strict=True):
                if entry.is_dir():
                    target.mkdir(parents=True, exist_ok=True)
                else:
                    _write(archive.open(entry), target, entry.external_attr >> 16)

    def from_tar(self, path: Path) -> None:
        links = []
        with tarfile.open(path, tarinfo=_StrictEntry) as archive:
            for entry in archive:
                original = self._admit(entry.linkname, 0) if entry.islnk() else None
                target = self._admit(entry.name, original.stat().st_size if original else entry.size)
                if entry.isdir():
                    target.mkdir(parents=True, exist_ok=True)
                elif entry.issym():
                    links.append((target, entry.linkname))
                elif original:
                    if original != target:
                        _write(original.open("rb"), target, entry.mode)
                elif entry.isfile() and (contents := archive.extractfile(entry)):
                    _write(contents, target, entry.mode)
                else:
                    raise Rejected(f"its entry {entry.name!r} is a device or a pipe", _UNTRUSTED)
            while archive.fileobj and (padding := archive.fileobj.read(2**20)):  # a checksum is at the very end
                self._admit("", len(padding))
        self._link(links)

    def _link(self, links: list[tuple[Path, str]]) -> None:
        """Links come last, so that nothing is ever written through one."""
        for link, destination in links:
            if os.path.isabs(destination) or any(parent.is_symlink() for parent in link.parents):
                raise self._escapes(link)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(destination)
        for link, _ in links:
            try:
                destination_path = Path(os.path.realpath(link, strict=link.exists()))
            except OSError:
                raise self._escapes(link) from None
            if not destination_path.is_relative_to(self._folder):
                raise self._escapes(link)

    def _escapes(self, link: Path) -> Rejected:
        return Rejected(f"its link {str(link.relative_to(self._folder))!r} leads outside its folder", _UNTRUSTED)

    def _admit(self, name: str, size: int) -> Path:
        relative = PurePosixPath(name.replace("\\", "/"))  # some Windows tools write backslashes
        if relative.is_absolute() or ".." in relative.parts:
            raise Rejected(f"its entry {name!r} would be written outside its folder", _UNTRUSTED)
        self._size += max(size, _SMALLEST_ENTRY)
        if self._size > self._limit:
            raise Rejected(
                f"it unpacks to more than {self._limit:,} bytes", "If that is right, raise max_unpacked_size."
            )
        return self._folder / relative


def _write(contents: IO[bytes], target: Path, mode: int) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with contents, target.open("wb") as file:
        shutil.copyfileobj(contents, file, 2**20)
    if mode & 0o100:
        target.chmod(target.stat().st_mode | 0o111)
