"""Opens an item's bytes, wherever they are."""

import base64
import errno
import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import av
from av.container import InputContainer
from av.stream import Disposition
from packaging.version import Version

from qwen25_omni_neuron.errors import InputError, OmniError
from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.access import real_path
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.refusals import check_bytes, past_limit, reason_of, undecodable, unusable
from qwen25_omni_neuron.inputs.sources.copies import CHUNK, Copy, lock_of, open_once
from qwen25_omni_neuron.inputs.sources.damage import NOT_DAMAGE
from qwen25_omni_neuron.inputs.sources.download import Download

_IN_MEMORY = {
    "image": "a PIL image or an array",
    "audio": "an array of samples",
    "video": "a list of frames",
}
_SCHEME = re.compile(r"(data|file)(?=:)|[a-z][a-z0-9+.-]{1,30}(?=://)", re.IGNORECASE)
# A browser's recorder puts commas in the media type, as in video/webm;codecs=vp8,opus;base64.
_CODECS = re.compile(
    r"""[^,]{0,200};\s?codecs=[\w.,"'% +-]{1,200}(;[^,]{1,200})?;base64(?=,)""", re.IGNORECASE
)
# FFmpeg's readers for files that hold their own media. It also has some for playlists, scripts and text.
_CONTAINERS = (
    "wav,w64,aiff,au,caf,flac,mp3,aac,ac3,eac3,dts,ogg,amr,wv,ape,nistsphere,asf,mov,matroska,avi,flv,"
    "mpeg,mpegts,mpegvideo,mxf,dv,nut,ivf,h264,hevc,m4v,mjpeg,yuv4mpegpipe,gif,apng,jpeg_pipe,png_pipe"
)
# Before version 19, which needs Python 3.12, PyAV refuses a tag that is not UTF-8 unless it is given this
# option. Version 19 accepts such tags, and refuses the option.
_TAG_OPTIONS: dict[str, Any] = {"metadata_errors": "ignore"} if Version(av.__version__).major < 19 else {}
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)  # only a write meets these


class _ForFFmpeg:
    """Wraps a file so that a bad seek, from a damaged header, returns the error code that FFmpeg expects."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.read, self.tell = file, file.read, file.tell

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -errno.EINVAL


def open_file(item: MediaItem) -> BinaryIO:
    """Opens an item as a seekable file at its first byte. It is nameless, so FFmpeg goes by content alone."""
    try:
        file = _open(item)
    except InputError:
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        raise unusable(item, "does not exist", "Check the path", "media_not_found") from error
    except (OSError, ValueError, RuntimeError) as error:
        if getattr(error, "errno", None) in _DISK_FULL:
            raise _cannot_store(error) from error
        raise unusable(item, f"cannot be opened ({reason_of(error)})", "Give a readable file") from error
    try:
        size = file.seek(0, io.SEEK_END)
        check_bytes(item, size, _byte_limit(item, limits.MAX_BYTES))
        if size == 0:
            raise undecodable(item, "it is empty")
    except BaseException:
        file.close()
        raise
    file.seek(0)
    return file


@contextmanager
def open_container(item: MediaItem) -> Iterator[InputContainer]:
    """Opens an item with FFmpeg. Inside the block, FFmpeg's errors about the data become `InputError`."""
    # FFmpeg gets an open file and no protocol, so that nothing in it leads elsewhere.
    reading = {"protocol_whitelist": "none", "format_whitelist": _CONTAINERS}
    decoding = {"max_pixels": str(limits.MAX_PIXELS)}
    sizeless = False  # some of FFmpeg's decoders forget a size that is past the limit
    with open_file(item) as file:
        try:
            with av.open(
                _ForFFmpeg(file), "r", options=decoding, container_options=reading, **_TAG_OPTIONS
            ) as container:
                check_seconds(item, (container.duration or 0) / av.time_base)
                for stream in container.streams.video:
                    if stream.codec_context:  # a later frame can be larger than the header says
                        stream.codec_context.options = dict(decoding)
                    if stream.codec_context and item.modality == "video":
                        check_pixels(item, stream.codec_context.width, stream.codec_context.height)
                        sizeless |= not stream.codec_context.width
                yield container
        except NOT_DAMAGE:
            raise
        except av.FFmpegError as error:
            if sizeless:
                cause = f"has frames of no stated size, or past the limit of {limits.MAX_PIXELS:,} pixels"
                raise unusable(item, cause, "Check that it is complete, or scale it down") from error
            raise undecodable(item, reason_of(error)) from error


@contextmanager
def using_tmpdir() -> Iterator[None]:
    """Reports an `OSError` inside the block as a fault of the temporary folder, and not of the media."""
    try:
        yield
    except OSError as error:
        raise _cannot_store(error) from error


def download_of(item: MediaItem) -> Download | None:
    """Prepares the download of an item whose source is an http or https URL."""
    if isinstance(item.source, str) and item.source[:8].lower().startswith(("http://", "https://")):
        return Download(item, item.source, _copy_limit(item), partial(_check_url, item))
    return None


def moving_pictures(container: InputContainer) -> list[av.VideoStream]:
    """Lists the video streams, the default one first, without cover art."""
    streams = [each for each in container.streams.video if Disposition.attached_pic not in each.disposition]
    return sorted(streams, key=lambda each: Disposition.default not in each.disposition)


def check_pixels(item: MediaItem, width: int, height: int) -> None:
    """Refuses an image or a frame that has too many pixels."""
    if width * height > limits.MAX_PIXELS:
        cause = f"is {width:,} x {height:,} pixels, past the limit of {limits.MAX_PIXELS:,}"
        raise past_limit(item, cause, "Scale it down")


def check_seconds(item: MediaItem, seconds: float) -> None:
    """Refuses a clip or a video that is too long."""
    if seconds > limits.MAX_SECONDS:
        cause = f"is longer than the limit of {limits.MAX_SECONDS:,} s"
        raise past_limit(item, cause, "Split it into shorter files")


def _cannot_store(error: Exception) -> OmniError:
    message = f"A temporary file cannot be written ({reason_of(error)}). Set TMPDIR to a folder with room."
    return OmniError(message, code="cannot_write")


def _open(item: MediaItem) -> BinaryIO:
    source = item.source
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, os.PathLike):
        return _open_path(item, os.fsdecode(source))
    if isinstance(source, str):
        return _open_address(item, source)
    if hasattr(source, "read"):
        return _open_stream(item, source)
    cure = f"Give a path, a URL, bytes, an open file or {_IN_MEMORY[item.modality]}"
    raise unusable(item, f"is of type {type(source).__name__}", cure, "invalid_message")


def _open_address(item: MediaItem, address: str) -> BinaryIO:
    match = _SCHEME.match(address)
    scheme = match[0].lower() if match else None
    if scheme is None:
        return _open_path(item, address)
    if scheme == "file":
        return _open_path(item, path_in(item, address))
    if scheme == "data":
        with using_tmpdir():
            return open_once(item, lambda: Copy(item, [_data_in(item, address)], _copy_limit(item)))
    if address in item.access.downloaded:
        return os.fdopen(os.open(item.access.downloaded[address], os.O_RDONLY), "rb")
    if download := download_of(item):
        return open_once(item, download.copy)
    raise unusable(item, f"is a {scheme}: URL, which is not supported", "Give an http, https or data URL")


def _open_path(item: MediaItem, path: str) -> BinaryIO:
    # First of all, so that a refusal does not tell whether the file exists.
    if not item.access.allows_file(path):
        cure = "Send it as a data: URL, or start the server with --allow-folder"
        raise unusable(item, "is not in a folder that may be read", cure, "media_not_allowed")
    unrestricted = item.access.folders is None
    target = Path(path).expanduser() if unrestricted else real_path(path)
    mode = target.stat().st_mode
    if stat.S_ISREG(mode):
        return os.fdopen(os.open(target, os.O_RDONLY), "rb")
    if stat.S_ISFIFO(mode) and unrestricted:  # a server would wait for a writer for ever
        return open_once(item, partial(_copy_pipe, item, target))
    raise unusable(item, f"is {'a folder' if stat.S_ISDIR(mode) else 'not a regular file'}", "Give a file")


def path_in(item: MediaItem, url: str) -> str:
    """The path that a `file:` URL names."""
    path = re.sub(r"^file:(//(localhost(?=/))?)?", "", url, flags=re.IGNORECASE)
    # Qwen's examples put file:// before a path as it is, with no escapes.
    return path if item.access.allows_file(path) and os.path.lexists(path) else unquote(path)


def _data_in(item: MediaItem, url: str) -> bytes:
    end = match.end() if (match := _CODECS.match(url)) else url.find(",")
    header, text = (url[:end], url[end + 1 :]) if end >= 0 else (url, "")
    check_bytes(item, len(text) * 3 // 4, _copy_limit(item))
    data = unquote_to_bytes(text)
    if not header.lower().endswith(";base64"):
        return data
    data = data.translate(None, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise undecodable(item, "its base64 is not valid") from error


def _check_url(item: MediaItem, url: str) -> None:
    if not item.access.allows_url(url):
        cause = f"leads to the host {str(urlsplit(url).hostname)[:100]!r}, which may not be contacted"
        cure = "Send it as a data: URL, or start the server with --allow-host"
        raise unusable(item, cause, cure, "media_not_allowed")


def _open_stream(item: MediaItem, stream: Any) -> BinaryIO:
    if isinstance(stream, io.TextIOBase):
        raise unusable(item, "is open as text", "Open it in the mode 'rb'", "invalid_message")
    if not getattr(stream, "seekable", bool)():
        # Kept with the stream, which `count` and then `generate` may both be given.
        return open_once(stream, partial(_copy, item, stream))
    return open_once(item, partial(_copy_from_start, item, stream))


def _copy_from_start(item: MediaItem, stream: Any) -> Copy:
    with lock_of(stream):
        position = stream.tell()
        stream.seek(0)
        try:
            return _copy(item, stream)
        finally:
            stream.seek(position)


def _copy_pipe(item: MediaItem, path: Path) -> Copy:
    with path.open("rb") as pipe:
        return _copy(item, pipe)


def _copy(item: MediaItem, stream: Any) -> Copy:
    return Copy(item, iter(partial(stream.read, CHUNK), b""), _copy_limit(item))


def _copy_limit(item: MediaItem) -> int:
    return _byte_limit(item, limits.MAX_COPIED_BYTES)


def _byte_limit(item: MediaItem, limit: int) -> int:
    return min(limit, limits.MAX_IMAGE_BYTES) if item.modality == "image" else limit
