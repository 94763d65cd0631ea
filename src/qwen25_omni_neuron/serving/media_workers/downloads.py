"""Downloads a request's URLs before a worker decodes them, so that a slow host occupies no worker."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.access import Access
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.sources.download import Download
from qwen25_omni_neuron.inputs.sources.opening import download_of, using_tmpdir

MAX_DOWNLOADING = 16  # requests at once. Each fetches its URLs one after another.


class Downloads:
    """Limits how many requests download, or keep downloaded files, at once."""

    def __init__(self, access: Access) -> None:
        self._access, self._turns = access, asyncio.Semaphore(MAX_DOWNLOADING)

    @asynccontextmanager
    async def fetched(self, items: list[MediaItem]) -> AsyncIterator[Access]:
        """Yields an `Access` under which the items' URLs are read from temporary files."""
        downloads = await asyncio.to_thread(_downloads_for, items)
        if not downloads:
            yield self._access
            return
        async with self._turns, AsyncExitStack() as kept:
            with using_tmpdir():
                folder = kept.enter_context(TemporaryDirectory(prefix="qwen25-omni-"))
                files = {url: Path(folder, str(index)) for index, url in enumerate(downloads)}
                deadline = asyncio.get_running_loop().time() + limits.DOWNLOAD_SECONDS
                for url, download in downloads.items():
                    await download.save(files[url], deadline)
            yield replace(self._access, downloaded=files)


def _downloads_for(items: list[MediaItem]) -> dict[str, Download]:
    files = []
    for item in items:
        files.append(item)
        is_list = item.modality == "video" and isinstance(item.source, list)
        if is_list and len(item.source) <= limits.MAX_FRAMES:  # a worker refuses a longer one
            files += [replace(item, modality="image", source=frame) for frame in item.source]
    return {file.source: download for file in files if (download := download_of(file))}
