"""Reads a text file however an editor or a spreadsheet saved it."""

import codecs
import gzip
import io
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qgrad.errors import SettingError
from qgrad.limits import check_expansion, check_fits

_PIECE, _STRETCH, _START = 2**24, 2**20, 4096
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def existing_file(path: str) -> Path:
    """The file that the setting `path` names."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise SettingError(f"path={path} is not a file (looked for {file.absolute()}).")
    return file


def read_bytes(path: Path) -> bytes:
    """The content, unpacked if it is gzipped."""
    with _reading(path):
        check_fits(str(path), path.stat().st_size, "Use a part of the data.")
        content = path.read_bytes()
        # By content: browsers unpack downloads and keep the name.
        return _unpacked(path, content) if content.startswith(b"\x1f\x8b") else content


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise SettingError(f"{path} cannot be read ({error}). Fetch it again.") from None


def _unpacked(path: Path, content: bytes) -> bytes:
    with gzip.open(io.BytesIO(content)) as file, io.BytesIO() as whole:
        while piece := file.read(_PIECE):
            check_expansion(path, whole.tell() + len(piece))
            whole.write(piece)
        return whole.getvalue()


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text, with accents composed, lines that end in a line feed, and no byte-order mark."""
    content = read_bytes(path)
    text = _Decoder(path, content[:_START], encoding).decode(content, is_last=True)
    return unicodedata.normalize("NFC", text)


def read_pieces(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The text of a file of any size, in stretches. It is as `read_text` gives it, but accents stay as they are."""
    with _reading(path), path.open("rb") as raw:
        file = gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
        content = file.read(_STRETCH)
        decoder = _Decoder(path, content[:_START], encoding)
        while content:
            following = file.read(_STRETCH)
            yield decoder.decode(content, is_last=not following)
            content = following


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The lines of `read_pieces`, with their line feeds."""
    rest = ""
    for piece in read_pieces(path, encoding):
        *lines, rest = (rest + piece).split("\n")
        yield from (f"{line}\n" for line in lines)
    if rest:
        yield rest


class _Decoder:
    """Decodes the bytes of one file, in order."""

    def __init__(self, path: Path, start: bytes, encoding: str | None) -> None:
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise SettingError(f"{path} is a workbook, a document or an archive. Save it as CSV or plain text.")
        self._path, self._encoding = path, encoding or _encoding_of(start)
        try:
            b" ".decode(self._encoding, "ignore")  # which also refuses codecs that are not for text
        except LookupError:
            raise SettingError(f"encoding={encoding} is unknown. Try utf-8, cp1252 or shift_jis.") from None
        if (name := codecs.lookup(self._encoding).name) in ("utf-16", "utf-32") and not start.startswith(tuple(_MARKS)):
            name += "-le"  # without a mark, the decoder in parts would not guess
        self._decoder = codecs.getincrementaldecoder(name)()
        self._line, self._held, self._is_first = 1, "", True

    def decode(self, content: bytes, is_last: bool) -> str:
        try:
            text = self._held + self._decoder.decode(content, is_last)
        except UnicodeDecodeError as error:
            line = self._line + error.object[: error.start].decode(self._encoding, "replace").count("\n")
            raise SettingError(
                f"{self._path}, line {line}, is not {self._encoding}. Save it as UTF-8, or name its encoding, such as "
                "data.encoding=cp1252 for a file from Windows."
            ) from None
        text = text.lstrip("\ufeff") if self._is_first else text
        ready = text.removesuffix("\x1a") if is_last else text.rstrip("\r")  # a line feed may follow
        self._line, self._held, self._is_first = self._line + ready.count("\n"), text[len(ready) :], False
        return ready.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if start.count(0) > len(start) / 8:  # UTF-16 without a mark: the high byte of a Latin letter is zero
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    return "utf-8"
