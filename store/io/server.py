"""Requests to a server that may be away for a while, and errors that name the real cause."""

import itertools
import logging
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from tailrace.store.errors import StoreError
from tailrace.store.io.clouds import HOW_TO_SIGN_IN, Bucket, find_bucket
from tailrace.store.io.failures import Failure, explain
from tailrace.store.io.interface import read_only

R = TypeVar("R")

OUTAGE_S = 150.0  # how long a server may be away
FIRST_CONTACT_S = 10.0  # for one that has never answered, whose address is probably wrong
_LONGEST_PAUSE_S = 2.0
_QUIET_S = 5.0  # a shorter outage is not worth a word
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
_MAY_NOT_WRITE = ("AccessDenied", "AuthorizationPermissionMismatch")


@dataclass
class _Contact:
    """What this process knows of one bucket's server."""

    has_answered: bool = False
    said_away: bool = False  # many threads wait at once, and one line is enough


_contacts: dict[tuple[str, str], _Contact] = {}


class Server:
    """The way to one bucket, for the store at `path`."""

    def __init__(self, scheme: str, bucket: str, path: str) -> None:
        self.scheme, self.bucket, self.path = scheme, bucket, path
        self._contact = _contacts.setdefault((scheme, bucket), _Contact())

    def request(
        self, send: Callable[[Bucket], R], key: str | None = None, *, writing: bool = False
    ) -> R:
        """`send`, until it succeeds or is refused. `key` names an object that may be absent."""
        if writing and self.scheme.startswith("http"):
            raise read_only(self.path)
        bucket, failed_at, pauses = None, None, _pauses()
        while True:
            try:
                bucket = find_bucket(self.scheme, self.bucket)
                result = send(bucket)
            except (StoreError, MemoryError, ImportError):
                raise
            except Exception as error:  # obstore's, botocore's and the builtin ones share no other
                failure = explain(error)
            else:
                self._contact.has_answered, self._contact.said_away = True, False
                return result
            self._contact.has_answered |= failure.status is not None
            if key and failure.status == 404 and failure.code not in _NO_BUCKET:
                raise FileNotFoundError(f"{self.path}/{key}")
            if not (failure.passing or (writing and failure.status == 409)):
                raise self._refusal(failure, bucket, writing)
            failed_at = failed_at or time.monotonic()
            self._wait(failure, time.monotonic() - failed_at, next(pauses))

    def _wait(self, failure: Failure, waited_s: float, pause_s: float) -> None:
        contact = self._contact
        patience_s = OUTAGE_S if contact.has_answered else FIRST_CONTACT_S
        if waited_s > patience_s:
            raise StoreError(
                f"gave up on {self.path} after {patience_s:.0f} s: {failure.cause}.\n"
                "Nothing committed is lost. Check the server and its address, then run it again."
            )
        if waited_s > _QUIET_S and contact.has_answered and not contact.said_away:
            contact.said_away = True
            message = "waiting up to %.0f s for %s: %s."
            logging.getLogger("tailrace").warning(message, patience_s, self.path, failure.cause)
        time.sleep(pause_s)

    def _refusal(self, failure: Failure, bucket: Bucket | None, writing: bool) -> StoreError:
        sign_in = HOW_TO_SIGN_IN.get(self.scheme, "A web server's folder must be public.")
        denied, advice = failure.status in (401, 403), "Nothing committed is lost."
        if denied and bucket and not bucket.signed:
            return StoreError(f"no credentials for {self.path}, and it needs them.\n{sign_in}")
        if denied and writing and failure.code in _MAY_NOT_WRITE:
            return read_only(self.path)
        if denied:
            advice = "Check the credentials, and that they may use this bucket."
        elif failure.code in _NO_BUCKET:
            advice = "There is no such bucket. Make it, or check the path."
        elif writing and failure.status == 501:
            advice = "It cannot create an object only if its name is free. Use another server."
        elif failure.in_settings:
            advice = sign_in
        return StoreError(f"cannot use {self.path}: {failure.cause}.\n{advice}")


def _pauses() -> Iterator[float]:
    """Seconds between attempts. They vary, so that many writers do not come back together."""
    jitter = random.Random()  # not the shared generator, which users seed
    for attempt in itertools.count():
        yield min(0.05 * 2 ** min(attempt, 10), _LONGEST_PAUSE_S) * jitter.uniform(0.5, 1)
