"""Fetches a URL within a time and a size."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from urllib.parse import urljoin

import requests
import urllib3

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


def download(item: Named, url: str, limit: int, check_url: Callable[[str], None]) -> Copy:
    """`check_url` sees each address before it is contacted, and raises to forbid it."""
    deadline = time.monotonic() + limits.DOWNLOAD_SECONDS
    result: Future[Copy] = Future()

    def fetch() -> None:
        try:
            with requests.Session() as session, _follow(item, session, url, check_url, deadline) as response:
                result.set_result(Copy(item, _body(item, response, limit, deadline), limit))
        except Exception as error:
            result.set_exception(error)

    # A socket's timeout bounds neither a name's look-up nor headers that trickle in.
    thread = threading.Thread(target=fetch, name="download", daemon=True)
    thread.start()
    thread.join(limits.DOWNLOAD_SECONDS)
    if not result.done():
        raise _too_slow(item)
    try:
        return result.result()
    except InputError:
        raise
    except Exception as error:
        for kind, cause in _CAUSES:
            if isinstance(error, kind):
                raise _failed(item, cause) from None
        raise


def _follow(
    item: Named, session: requests.Session, url: str, check_url: Callable[[str], None], deadline: float
) -> requests.Response:
    for _ in range(limits.MAX_REDIRECTS + 1):
        if time.monotonic() > deadline:
            raise _too_slow(item)
        request = requests.Request("GET", url, _HEADERS).prepare()
        url = str(request.url)  # as it will be sent, so that the check cannot read it another way
        check_url(url)
        # The session's own `get` would add .netrc's passwords, and read a redirect's body whole.
        settings = session.merge_environment_settings(url, {}, True, None, None)
        response = session.get_adapter(url).send(request, timeout=limits.STALL_SECONDS, **settings)
        target = session.get_redirect_target(response)
        if target is None:
            return response
        response.close()
        url = urljoin(url, target)
    raise _failed(item, f"it redirects more than {limits.MAX_REDIRECTS} times")


def _body(item: Named, response: requests.Response, limit: int, deadline: float) -> Iterator[bytes]:
    if response.status_code != 200:
        code = "media_not_found" if response.status_code in (404, 410) else "download_failed"
        raise _failed(item, f"the server answered HTTP {response.status_code}", code)
    check_bytes(item, response.raw.length_remaining or 0, limit)
    while chunk := response.raw.read1(CHUNK, decode_content=True):
        if time.monotonic() > deadline:
            raise _too_slow(item)
        yield chunk


def _too_slow(item: Named) -> InputError:
    cause = f"takes longer to download than the limit of {limits.DOWNLOAD_SECONDS} s"
    return past_limit(item, cause, "Download it yourself and give the file")


def _failed(item: Named, cause: str, code: str = "download_failed") -> InputError:
    return unusable(item, f"cannot be downloaded ({cause})", "Check the URL, or give the file itself", code)
