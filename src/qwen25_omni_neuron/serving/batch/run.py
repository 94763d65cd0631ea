"""Runs a file of OpenAI Batch lines through the server's request code."""

import asyncio
import math
import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from qwen25_omni_neuron.errors import EngineError, InputError
from qwen25_omni_neuron.inputs.refusals import reason_of
from qwen25_omni_neuron.progress import Advance, Progress
from qwen25_omni_neuron.serving.batch.input import IdSet, Line, lines_to_run, open_input
from qwen25_omni_neuron.serving.batch.output import RESUME, open_output, write_result
from qwen25_omni_neuron.serving.chat.completion import Completion
from qwen25_omni_neuron.serving.chat.request import parse_chat
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.errors import HttpError, describe
from qwen25_omni_neuron.serving.responses.request import parse_responses
from qwen25_omni_neuron.serving.responses.response import ModelResponse
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.serving.transcription.request import parse_fields
from qwen25_omni_neuron.serving.transcription.run import transcribe
from qwen25_omni_neuron.transcription.formats import as_json, formatted
from qwen25_omni_neuron.validation import check_choice

TICK_SECONDS = 0.5


def run_batch(config: ServerConfig, source: Path, output: Path, shard: tuple[int, int] = (1, 1)) -> int:
    """Runs the lines of `source` that have no success in `output` yet. Returns how many failed."""
    progress = Progress()
    with ExitStack() as held:
        succeeded = held.enter_context(closing(IdSet()))
        try:
            requests = held.enter_context(open_input(source))
            results = held.enter_context(open_output(output, succeeded))
        except OSError as error:
            message = f"Cannot open {error.filename or output} ({reason_of(error)}). Check the path and disk."
            raise InputError(message, code="cannot_open") from error
        total = sum(1 for _ in lines_to_run(requests, shard, succeeded))
        if not total:
            progress.say("No line is left to run.")
            return 0
        service = Service(
            replace(config, allowed_folders=None, max_queue=sys.maxsize, max_wait_seconds=math.inf)
        )
        service.load(preload=False)
        held.callback(service.close)
        try:
            with progress.task("Running", total, "lines") as advance:
                run = _Run(service, lines_to_run(requests, shard, succeeded), results, advance)
                asyncio.run(run.finish())
        except KeyboardInterrupt:
            progress.say(f"Stopped. The results so far are in {output}. {RESUME}")
            raise
    outcome = f"{total - run.failed:,} succeeded and {run.failed:,} failed"
    progress.say(f"In this run, {outcome}. The results of all runs are in {output}.")
    return run.failed


class _Run:
    def __init__(self, service: Service, lines: Iterator[Line], results: BinaryIO, advance: Advance) -> None:
        self._service, self._lines, self._results, self._advance = service, lines, results, advance
        self.failed = 0

    async def finish(self) -> None:
        # Twice the slots, so that a prompt is ready whenever one is freed.
        work = asyncio.gather(*(self._work() for _ in range(2 * self._service.info.slots)))
        try:
            while not work.done():
                await asyncio.wait([work], timeout=TICK_SECONDS)
                self._check_engine()
            work.result()
        finally:
            work.cancel()
            await asyncio.gather(work, return_exceptions=True)

    def _check_engine(self) -> None:
        if problem := self._service.check_engine():
            message = f"The engine has stopped: {problem} {RESUME}"
            if self._service.omni.engine.health().problem:
                raise EngineError(message)
            print(f"Error: {message}", file=sys.stderr, flush=True)
            self._service.media_workers.close()
            os._exit(1)  # a hung thread would block an orderly exit, and every result is flushed

    async def _work(self) -> None:
        for line in self._lines:
            try:
                status, body = 200, await _answer(self._service, line)
            except Exception as error:
                self._check_engine()  # or else every line that is left would be recorded as failed
                status, body = describe(error)
                self.failed += 1
            write_result(self._results, line, status, body)
            self._advance()
            await asyncio.sleep(0)  # a bad line never waits, and a run of them must not starve the rest


async def _answer(service: Service, line: Line) -> Any:
    if line.problem:
        raise HttpError(400, *line.problem)
    url, body = line.request.get("url"), line.request.get("body")
    check_choice("method", line.request.get("method", "POST"), ("POST",), code="invalid_request")
    check_choice("url", url, _ROUTES, code="invalid_request")
    if not isinstance(body, dict):
        raise HttpError(400, "invalid_request", "A line needs a body that is an object.", "body")
    return await _ROUTES[url](service, body)


async def _chat(service: Service, body: dict[str, Any]) -> Any:
    return await Completion(service, await parse_chat(_unstreamed(body), service)).whole()


async def _response(service: Service, body: dict[str, Any]) -> Any:
    return await ModelResponse(service, await parse_responses(_unstreamed(body), service)).whole()


def _unstreamed(body: dict[str, Any]) -> dict[str, Any]:
    if body.get("stream"):
        raise HttpError(400, "unsupported_option", "A batch is not streamed. Leave stream out.", "stream")
    return body


async def _transcription(service: Service, body: dict[str, Any], translate: bool) -> Any:
    source = body.pop("file", None) or body.pop("file_url", None)  # the second is vLLM's name
    if not isinstance(source, str):
        raise HttpError(400, "invalid_option", "Give the recording's path or URL as `file`.", "file")
    fields = parse_fields(_unstreamed(body))
    transcript = await transcribe(service, source, fields, translate)
    result = formatted(transcript, fields.response_format)
    if fields.subtitles:
        return as_json(transcript) | {fields.response_format: result}
    return result if isinstance(result, dict) else as_json(transcript)


_ROUTES: dict[str, Callable[[Service, dict[str, Any]], Awaitable[Any]]] = {
    "/v1/chat/completions": _chat,
    "/v1/responses": _response,
    "/v1/audio/transcriptions": partial(_transcription, translate=False),
    "/v1/audio/translations": partial(_transcription, translate=True),
}
