"""Reads a text file however an editor or a spreadsheet saved it."""

import codecs
import gzip
import io
import unicodedata
import zlib
from pathlib import Path

from qgrad.errors import SettingError
from qgrad.limits import check_expansion, check_fits

_PIECE = 2**24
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
    try:
        check_fits(str(path), path.stat().st_size, "Use a part of the data.")
        content = path.read_bytes()
        # By content: browsers unpack downloads and keep the name.
        return _unpacked(path, content) if content.startswith(b"\x1f\x8b") else content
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
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise SettingError(f"{path} is a workbook, a document or an archive. Save it as CSV or plain text.")
    encoding = encoding or _encoding_of(content)
    try:
        text = content.decode(encoding)
    except LookupError:
        raise SettingError(f"encoding={encoding} is unknown. Try utf-8, cp1252 or shift_jis.") from None
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise SettingError(
            f"{path}, line {line}, is not {encoding}. Save it as UTF-8, or name its encoding, such as "
            "data.encoding=cp1252 for a file from Windows."
        ) from None
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    return unicodedata.normalize("NFC", text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n"))


def _encoding_of(content: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return encoding
    start = content[:4096]
    if start.count(0) > len(start) / 8:  # UTF-16 without a mark: the high byte of a Latin letter is zero
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    return "utf-8"
