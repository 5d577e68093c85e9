"""Trying again when a server is busy or a connection breaks."""

import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TypeVar

import httpx2
from huggingface_hub.errors import OfflineModeIsEnabled

from tokprep.errors import TokprepError, log

Result = TypeVar("Result")

WAITS_SECONDS = (0.5, 1, 2, 4, 8, 16, 30, 60, 60, 60)
"""Between the tries of one request, unless the server names a wait. A request that gains bytes starts afresh."""

FIRST_CONTACT_WAITS_SECONDS = WAITS_SECONDS[:3]
"""For a server that has never answered, which more likely has the wrong name than a bad minute."""

TRY_LATER = (408, 429)
_LONGEST_WAIT_SECONDS = 3600
_quiet_until = 0.0


class Passing(Exception):
    """A refusal that is worth another try, whatever its status."""

    def __init__(self, response: httpx2.Response) -> None:
        self.response = response


def retrying(action: Callable[[], Result], what: str, *, first_contact: bool = False) -> Result:
    tries = 0
    while True:
        try:
            return action()
        except Exception as error:
            failure = next((cause for cause in causes(error) if _may_pass(cause)), None)
            if failure is None:
                raise
            response = getattr(failure, "response", None)
            waits = FIRST_CONTACT_WAITS_SECONDS if first_contact and response is None else WAITS_SECONDS
            # The library's own message may quote a signed URL.
            cause = type(failure).__name__ if response is None else f"HTTP {response.status_code}"
            if tries >= len(waits):
                raise TokprepError(
                    f"Cannot reach {what} ({cause}, {tries + 1} tries). Check the network and any proxy, then run the "
                    "same command to go on; or download the files elsewhere and use source=files source.path=FOLDER."
                ) from None
            wait = max(waits[tries], min(_named_wait(response), _LONGEST_WAIT_SECONDS))
            if wait >= 4:
                _announce(f"{cause} from {what}. Trying again in {wait:.0f} s.", wait)
            time.sleep(wait)
            tries += 1


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The Hub's clients wrap one error in another."""
    while error is not None:
        yield error
        error = error.__cause__


def status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _announce(message: str, wait: float) -> None:
    """Once for all of this process's connections."""
    global _quiet_until
    if time.monotonic() >= _quiet_until:
        _quiet_until = time.monotonic() + wait
        log.info(message)


def _may_pass(error: BaseException) -> bool:
    status = status_of(error)
    broken = isinstance(error, httpx2.TransportError | ConnectionError) and not isinstance(error, OfflineModeIsEnabled)
    return broken or isinstance(error, Passing) or status in TRY_LATER or (status or 0) >= 500


def _named_wait(response: httpx2.Response | None) -> float:
    if response is None:
        return 0
    if after := response.headers.get("Retry-After"):
        try:
            return int(after) if after.isdigit() else (parsedate_to_datetime(after) - datetime.now(UTC)).total_seconds()
        except (ValueError, TypeError):
            return 0
    from huggingface_hub.utils import parse_ratelimit_headers  # slow to import

    limit = parse_ratelimit_headers(response.headers)  # the Hub's own header, in whole seconds
    return limit.reset_in_seconds + 1 if limit and response.status_code == 429 else 0
