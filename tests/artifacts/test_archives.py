import io
import os
import tarfile
import zipfile

import pytest

from lightning_resilience import FetchError, fetch


def zip_of(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, contents in files.items():
            archive.writestr(name, contents)
    return buffer.getvalue()


def tar_of(files, compression="gz"):
    """A value is the contents, or the type and the target of a link."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, contents in files.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o4755
            if isinstance(contents, tuple):
                entry.type, entry.linkname = contents
            else:
                entry.size = len(contents)
            archive.addfile(entry, io.BytesIO(contents) if entry.size else None)
    return buffer.getvalue()


FILES = {"set/a.txt": b"a", "set/deep/é.txt": b"b" * 5000}


@pytest.mark.parametrize(
    "body", [zip_of(FILES), *(tar_of(FILES, kind) for kind in ("", "gz", "bz2", "xz"))], ids=range(5)
)
def test_archives_are_unpacked_once(web, body):
    web.body = body
    folder = fetch(web.url, extract=True)
    assert {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.txt")} == FILES
    assert (fetch(web.url, extract=True), fetch(web.url).read_bytes(), len(web.requests)) == (folder, body, 1)


def test_links_inside_a_tar_are_kept_and_special_permissions_are_not(web):
    web.body = tar_of({"./a/run": b"x", "b/soft": (tarfile.SYMTYPE, "../a/run"), "hard": (tarfile.LNKTYPE, "./a/run")})
    folder = fetch(web.url, extract=True)
    assert (folder / "b/soft").read_bytes() == (folder / "hard").read_bytes() == b"x"
    assert os.access(folder / "a/run", os.X_OK) and not (folder / "a/run").stat().st_mode & 0o4000


LINK = tarfile.SYMTYPE
BAD = {
    "an HTML page": (b"\n<!DOCTYPE html><title>Sign in</title>", "an HTML page, not an archive. Use a direct link"),
    "no archive": (b"plain text", "not a zip or tar archive"),
    "an empty file": (b"", "not a zip or tar archive"),
    "zeros": (bytes(2000), "not a zip or tar archive"),
    "a truncated tar": (tar_of({"a": os.urandom(90_000)})[:50_000], "can't be unpacked"),
    "a tar cut inside a header": (tar_of(FILES, "")[:1100], "can't be unpacked"),
    "a tar with a damaged header": (tar_of(FILES, "").replace(b"set/deep", b"SET/DEEP"), "can't be unpacked"),
    "a wrong gzip checksum": (tar_of(FILES)[:-8] + bytes(8), "can't be unpacked"),
    "a damaged zip": (zip_of({"a": b"x" * 999}).replace(b"\xab\xa8", b"\0\0"), "can't be unpacked"),
    "a file where a folder must be": (zip_of({"a": b"", "a/b": b""}), "can't be unpacked"),
    "zip: parent": (zip_of({"../../../../out": b"x"}), "outside its folder"),
    "zip: backslashes": (zip_of({"..\\..\\out": b"x"}), "outside its folder"),
    "tar: absolute": (tar_of({"/out": b"x"}), "outside its folder"),
    "tar: link out": (tar_of({"link": (LINK, "../../../..")}), "leads outside"),
    "tar: write through a link": (tar_of({"link": (LINK, "../../../.."), "link/out": b"x"}), "can't be unpacked"),
    "tar: chain of links": (tar_of({"a/up": (LINK, ".."), "b": (LINK, "a/up/..")}), "leads outside"),
    "tar: link that is inside only until it is moved": (tar_of({"a": (LINK, "../unpacked/b")}), "leads outside"),
    "tar: hard link out": (tar_of({"a": (tarfile.LNKTYPE, "../../../../out")}), "outside its folder"),
    "tar: device": (tar_of({"a": (tarfile.CHRTYPE, "")}), "a device or a pipe"),
    "zip bomb": (
        zip_of({"a": bytes(2_000_000)}),
        "more than 1,000,000 bytes. If that is right, raise max_unpacked_size",
    ),
    "tar bomb": (tar_of({"a": bytes(400_000), **dict.fromkeys("bc", (tarfile.LNKTYPE, "a"))}), "more than 1,000,000"),
    "many empty files": (zip_of({str(n): b"" for n in range(2000)}), "more than 1,000,000"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_archive_is_refused_and_nothing_is_left(web, tmp_path, cached_files, name):
    web.body, message = BAD[name]
    with pytest.raises(FetchError, match=f"{web.url} could not be fetched: .*{message}"):
        fetch(web.url, extract=True, max_unpacked_size=1_000_000)
    assert (cached_files(), list(tmp_path.rglob("out"))) == ([], [])


def test_an_html_page_is_not_cached_under_an_archives_name(web, cached_files):
    web.body = b"<!-- quota --><html>Too many users have downloaded this file</html>"
    with pytest.raises(FetchError, match="an HTML page"):
        fetch(web.url.replace(".bin", ".tar.gz"))
    assert cached_files() == []
    assert fetch(web.url).read_bytes() == web.body
    web.body = zip_of(FILES)
    assert (fetch(web.url, extract=True) / "set/a.txt").exists()
