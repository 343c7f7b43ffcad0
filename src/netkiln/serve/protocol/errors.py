"""What a client is told of an exception."""

import logging

from netkiln.base.errors import Error
from netkiln.serve.memory import describe_shortage
from netkiln.serve.messages import ServeError, Status


def for_client(error: Exception, subject: str) -> ServeError:
    """The details of a fault in the server go only to the log, which says that `subject` met it."""
    if isinstance(error, Error):
        return error if isinstance(error, ServeError) else ServeError(str(error))
    if isinstance(error, MemoryError):
        return ServeError(describe_shortage(error), Status.INTERNAL)
    logging.getLogger("netkiln.serve").error("%s met a fault in the server", subject, exc_info=error)
    return ServeError(f"a fault in the server, which its log describes: {type(error).__name__}", Status.INTERNAL)
