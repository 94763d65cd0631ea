"""Downloads a URL, within limits on time and size."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urljoin

import requests
import urllib3

from qwen25_omni_neuron.background import in_background
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.refusals import Named, check_bytes, past_limit, unusable
from qwen25_omni_neuron.inputs.sources.copies import CHUNK, Copy

_HEADERS = {"User-Agent": "qwen25-omni-neuron", "Accept": "*/*"}
# The libraries' own messages quote the URL, which can hold a secret.
_CAUSES = (
    ((requests.Timeout, urllib3.exceptions.TimeoutError), "the server did not answer in time"),
    (requests.exceptions.SSLError, "no trusted TLS connection could be made"),
    (requests.ConnectionError, "the server cannot be reached"),
    (ValueError, "the address is not a valid http or https URL"),
    (urllib3.exceptions.HTTPError, "the transfer broke off"),
)


class Download:
    """One URL, of at most `limit` bytes. `check_url` sees each address first, and raises to forbid it.

    It runs on a thread of its own, as a socket's timeout bounds neither DNS nor headers that trickle in.
    """

    def __init__(self, item: Named, url: str, limit: int, check_url: Callable[[str], None]) -> None:
        self._item, self._url, self._limit, self._check_url = item, url, limit, check_url
        self._abandoned = threading.Event()

    def copy(self) -> Copy:
        """Blocks until the whole file is there."""
        with self._waiting():
            copying = in_background(lambda: Copy(self._item, self._chunks(), self._limit), "download")
            return copying.result(limits.DOWNLOAD_SECONDS)

    async def save(self, path: Path, deadline: float) -> None:
        """Writes the file to `path` by `deadline`, a time of the event loop."""

        def write() -> None:
            with file:
                file.writelines(self._chunks())

        file = path.open("wb")  # here, so that an abandoned thread creates nothing
        with self._waiting():
            async with asyncio.timeout_at(deadline):
                await asyncio.wrap_future(in_background(write, "download"))

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Turns a failed download into an `InputError`, and on exit tells the download's thread to stop."""
        try:
            yield
        except InputError:
            raise
        except TimeoutError:
            cause = f"takes longer to download than the limit of {limits.DOWNLOAD_SECONDS} s"
            raise past_limit(self._item, cause, "Download it yourself and give the file") from None
        except Exception as error:
            if cause := next((text for kind, text in _CAUSES if isinstance(error, kind)), ""):
                raise self._failed(cause) from None
            raise
        finally:
            self._abandoned.set()

    def _chunks(self) -> Iterator[bytes]:
        with requests.Session() as session, self._follow_redirects(session) as response:
            if response.status_code != 200:
                code = "media_not_found" if response.status_code in (404, 410) else "download_failed"
                raise self._failed(f"the server answered HTTP {response.status_code}", code)
            check_bytes(self._item, response.raw.length_remaining or 0, self._limit)
            size = 0
            while not self._abandoned.is_set() and (chunk := response.raw.read1(CHUNK, decode_content=True)):
                check_bytes(self._item, size := size + len(chunk), self._limit)
                yield chunk

    def _follow_redirects(self, session: requests.Session) -> requests.Response:
        """Sends a GET, and follows redirects itself so that each address is checked.

        The session's own `get` would also add .netrc's passwords, and read a redirect's body whole.
        """
        url = self._url
        for _ in range(limits.MAX_REDIRECTS + 1):
            request = requests.Request("GET", url, _HEADERS).prepare()
            url = str(request.url)  # as it will be sent, so that the check cannot read it another way
            self._check_url(url)
            settings = session.merge_environment_settings(url, {}, True, None, None)
            response = session.get_adapter(url).send(request, timeout=limits.STALL_SECONDS, **settings)
            target = session.get_redirect_target(response)
            if target is None or self._abandoned.is_set():
                return response
            response.close()
            url = urljoin(url, target)
        raise self._failed(f"it redirects more than {limits.MAX_REDIRECTS} times")

    def _failed(self, cause: str, code: str = "download_failed") -> InputError:
        cure = "Check the URL, or give the file itself"
        return unusable(self._item, f"cannot be downloaded ({cause})", cure, code)
