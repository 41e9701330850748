"""Which failures are worth another try, and how long to wait before each."""

import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_chain, wait_fixed

from prefixflow.pipeline.errors import RunError, TransientError

logger = logging.getLogger(__name__)

RETRY_SECONDS = (1, 2, 10, 30, 120)
_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOENT}


def retrying(step: Callable[[], None]) -> None:
    """What Prefect does for a shard's task, for a step outside of one."""
    Retrying(
        retry=retry_if_exception_type(TransientError),
        wait=wait_chain(*map(wait_fixed, RETRY_SECONDS)),
        stop=stop_after_attempt(len(RETRY_SECONDS) + 1),
        before_sleep=lambda state: warn_of_retry(state.outcome and state.outcome.exception()),
        reraise=True,
    )(step)


def warn_of_retry(error: object) -> None:
    logger.warning("%s. Trying again.", error)


@contextmanager
def writing_to(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = RunError if error.errno in _LASTING else TransientError
        advice = ". Make room, then run the same command again" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        raise kind(f"cannot write to {name}: {error.strerror or error}{advice}") from error
