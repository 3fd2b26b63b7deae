"""Loggers that are ready to use."""

import logging
from logging import CRITICAL, DEBUG, ERROR, INFO, NOTSET, WARNING

from nbtensor.core.files import FilePath

__all__ = ["CRITICAL", "DEBUG", "ERROR", "INFO", "NOTSET", "WARNING", "getLogger", "get_logger"]

_ON_SCREEN = logging.Formatter(
    "%(levelname).1s%(asctime)s %(process)d %(pathname)s:%(funcName)s:%(lineno)d] %(message)s", "%m%d %H:%M:%S"
)
_handlers: dict[str, logging.Handler] = {}


def get_logger(
    name: str | None = None, filename: FilePath | None = None, filemode: str | None = None, level: int | None = None
) -> logging.Logger:
    """The logger `name`, which writes bare messages to `filename`, or else dated ones to standard error.

    A new logger's `level` is WARNING, and `filemode` is "a". A later call changes only what it names.
    The root logger, which has no name, is left as it is unless a file or a level is given.
    """
    logger = logging.getLogger(name)
    is_new = logger is not logging.root and logger.name not in _handlers
    if filename or is_new:
        handler = logging.FileHandler(filename, filemode or "a", "utf-8") if filename else logging.StreamHandler()
        handler.setFormatter(None if filename else _ON_SCREEN)
        if old := _handlers.get(logger.name):
            logger.removeHandler(old)
            old.close()
        _handlers[logger.name] = handler
        logger.addHandler(handler)
    if level is not None or is_new:
        logger.setLevel(WARNING if level is None else level)
    return logger


getLogger = get_logger
