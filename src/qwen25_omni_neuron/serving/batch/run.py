"""Runs a file of OpenAI Batch lines through the server's request code."""

import asyncio
import math
import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from qwen25_omni_neuron.errors import EngineError, InputError
from qwen25_omni_neuron.inputs.refusals import reason_of
from qwen25_omni_neuron.progress import Advance, Progress
from qwen25_omni_neuron.serving.batch.fingerprints import Fingerprints
from qwen25_omni_neuron.serving.batch.input import IdSet, Line, Requests, lines_to_run, open_input
from qwen25_omni_neuron.serving.batch.output import RESUME, locked, open_output, replaced_file, write_result
from qwen25_omni_neuron.serving.batch.resuming import Review
from qwen25_omni_neuron.serving.batch.summary import Summary, cut_json_warning
from qwen25_omni_neuron.serving.chat.completion import Completion
from qwen25_omni_neuron.serving.chat.request import parse_chat
from qwen25_omni_neuron.serving.chat.score import score
from qwen25_omni_neuron.serving.completions.request import parse_completions
from qwen25_omni_neuron.serving.completions.response import TextCompletion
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
Route = Callable[[Service, dict[str, Any]], Awaitable[Any]]


def run_batch(config: ServerConfig, source: Path, output: Path, shard: tuple[int, int] = (1, 1)) -> int:
    """Runs the lines of `source` that no success in `output` answers yet. Returns how many failed."""
    progress, summary = Progress(), Summary()
    with ExitStack() as held:
        with _opening(output):
            file, path = held.enter_context(open_input(source)), held.enter_context(locked(output))
        service = Service(
            replace(config, allowed_folders=None, max_queue=sys.maxsize, max_wait_seconds=math.inf)
        )
        service.load(preload=False)
        held.callback(service.close)
        progress.say("Checking the model's files, and any earlier results ...")
        fingerprints = Fingerprints(service.omni.engine.model, config)
        succeeded = held.enter_context(closing(IdSet()))
        with closing(Requests(file, shard)) as requests, _opening(output):
            review = Review(requests, fingerprints, summary)
            results = held.enter_context(open_output(path, review.keeps, succeeded))
        for sentence in review.report(replaced_file(path)):
            progress.warn(sentence)
        total = sum(1 for _ in lines_to_run(file, shard, succeeded))
        try:
            if total:
                with progress.task("Running", total, "lines") as advance:
                    lines = lines_to_run(file, shard, succeeded)
                    asyncio.run(_Run(service, fingerprints, lines, results, summary, advance).finish())
            else:
                progress.say("No line is left to run.")
        except KeyboardInterrupt:
            progress.say(f"Stopped. The results so far are in {output}. {RESUME}")
            raise
    progress.say(f"Of all the results in {output}, " + "\n".join(summary.report()))
    return summary.failed


@contextmanager
def _opening(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Cannot open {error.filename or output} ({reason_of(error)}). Check the path and disk."
        raise InputError(message, code="cannot_open") from error


@dataclass
class _Run:
    service: Service
    fingerprints: Fingerprints
    lines: Iterator[Line]
    results: BinaryIO
    summary: Summary
    advance: Advance

    async def finish(self) -> None:
        # Twice the slots, so that a prompt is ready whenever one is freed.
        work = asyncio.gather(*(self._work() for _ in range(2 * self.service.info.slots)))
        try:
            while not work.done():
                await asyncio.wait([work], timeout=TICK_SECONDS)
                self._check_engine()
            work.result()
        finally:
            work.cancel()
            await asyncio.gather(work, return_exceptions=True)

    def _check_engine(self) -> None:
        if problem := self.service.check_engine():
            message = f"The engine has stopped: {problem} {RESUME}"
            if self.service.omni.engine.health().problem:
                raise EngineError(message)
            print(f"Error: {message}", file=sys.stderr, flush=True)
            self.service.media.workers.close()
            os._exit(1)  # a hung thread would block an orderly exit, and every result is flushed

    async def _work(self) -> None:
        for line in self.lines:
            made_from = None
            try:
                route = _route(line)
                # Fingerprint before running, so that a file which changes meanwhile makes the line stale.
                made_from = await asyncio.to_thread(self.fingerprints.of, line.request)
                status, body = _judged(await route(self.service, line.request["body"]))
            except Exception as error:
                self._check_engine()  # or else every line that is left would be recorded as failed
                status, body = describe(error)
            self.summary.add(write_result(self.results, line, status, body, made_from))
            self.advance()
            await asyncio.sleep(0)  # bad lines never await, and many in a row would starve the others


def _judged(body: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """A reply's status and body. JSON that was cut short is a failure, which keeps what was written."""
    if warning := cut_json_warning(body):
        status, error = describe(HttpError(400, "incomplete_json", warning))
        return status, body | error
    return 200, body


def _route(line: Line) -> Route:
    if line.problem:
        raise HttpError(400, *line.problem)
    url, body = line.request.get("url"), line.request.get("body")
    check_choice("method", line.request.get("method", "POST"), ("POST",), code="invalid_request")
    check_choice("url", url, _ROUTES, code="invalid_request")
    if not isinstance(body, dict):
        raise HttpError(400, "invalid_request", "A line needs a body that is an object.", "body")
    return _ROUTES[url]


async def _chat(service: Service, body: dict[str, Any]) -> Any:
    return await Completion(service, await parse_chat(_unstreamed(body), service)).whole()


async def _response(service: Service, body: dict[str, Any]) -> Any:
    return await ModelResponse(service, await parse_responses(_unstreamed(body), service)).whole()


async def _text_completion(service: Service, body: dict[str, Any]) -> Any:
    return await TextCompletion(service, await parse_completions(_unstreamed(body), service)).whole()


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


_ROUTES: dict[str, Route] = {
    "/v1/chat/completions": _chat,
    "/v1/responses": _response,
    "/v1/completions": _text_completion,
    "/v1/score": lambda service, body: score(body, service),
    "/v1/audio/transcriptions": partial(_transcription, translate=False),
    "/v1/audio/translations": partial(_transcription, translate=True),
}
