"""The daemon's log: JSON lines on stderr, or plain ones on a terminal."""

import logging
import sys

import structlog
from aiohttp.http import HttpProcessingError
from structlog.stdlib import ProcessorFormatter
from structlog.typing import Processor


def configure_logging(level: str) -> None:
    """Libraries' records get the same form. The standard handler is used since it survives a full disk."""
    stamps: list[Processor] = [structlog.processors.add_log_level, structlog.processors.TimeStamper(fmt="iso")]
    formatter = ProcessorFormatter(
        foreign_pre_chain=stamps, processors=[ProcessorFormatter.remove_processors_meta, *_renderers()]
    )
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    # A request that does not parse is logged with its raw lines, and one of those may hold a token.
    logging.getLogger("aiohttp.server").addFilter(_is_not_about_a_bad_request)
    structlog.configure(
        [*stamps, ProcessorFormatter.wrap_for_formatter], logger_factory=structlog.stdlib.LoggerFactory()
    )


def _renderers() -> list[Processor]:
    if sys.stderr.isatty():
        return [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback, repr_native_str=True)]
    return [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]


def _is_not_about_a_bad_request(record: logging.LogRecord) -> bool:
    if not record.exc_info:
        return True
    _, error, _ = record.exc_info
    return not isinstance(error, HttpProcessingError)
