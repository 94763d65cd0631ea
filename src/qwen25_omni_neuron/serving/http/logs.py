"""The server's log: one line for each entry, as text or as JSON."""

import json
import logging
import re
import traceback
from datetime import UTC, datetime
from typing import Any

from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.records import current

_BARE = re.compile(r"[\w./:{}-]+", re.ASCII)  # a value that needs no quotes


def start_logging(config: ServerConfig) -> None:
    """Sends this process's log to standard error, with its progress and warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines() if config.log_format == "json" else _TextLines())
    log.handlers, log.propagate = [handler], False
    log.setLevel(config.log_level.upper())
    # Below warnings, the libraries log URLs, headers and whole messages.
    logging.basicConfig(handlers=[handler], level=max(log.level, logging.WARNING))
    logging.captureWarnings(True)


class _Lines(logging.Formatter):
    def _parts(self, entry: logging.LogRecord) -> tuple[str, str, dict[str, Any]]:
        """The time, the message and the fields."""
        record, message = current.get(), entry.getMessage()
        fields = ({"id": record.id} if record else {}) | getattr(entry, "fields", {})
        if entry.exc_info and entry.exc_info[0]:  # without its own message, which could quote a prompt
            kind, _, frames = entry.exc_info
            message += f" {kind.__name__}\n{''.join(traceback.format_tb(frames))}"
        time = datetime.fromtimestamp(entry.created, UTC).isoformat(timespec="milliseconds")
        return time.replace("+00:00", "Z"), message, fields


class _TextLines(_Lines):
    def format(self, record: logging.LogRecord) -> str:
        time, message, fields = self._parts(record)
        pairs = (f"{k}={v if _BARE.fullmatch(str(v)) else json.dumps(v)}" for k, v in fields.items())
        return " ".join((time, record.levelname, message.encode("unicode_escape").decode(), *pairs))


class _JsonLines(_Lines):
    def format(self, record: logging.LogRecord) -> str:
        time, message, fields = self._parts(record)
        return json.dumps({"time": time, "level": record.levelname, "message": message, **fields})
