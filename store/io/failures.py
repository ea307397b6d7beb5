"""Why a request to a server failed, and whether it is worth trying again.

A client's own words are never passed on, since they can quote a key or a signed address.
"""

import re
from typing import NamedTuple

_STATUS = re.compile(r"non-2xx status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z]{1,60})</Code>")
_PASSING_STATUSES = (408, 429)
_PASSING_CODES = ("RequestTimeout", "IncompleteBody")
_NOT_IMPLEMENTED = 501


class Failure(NamedTuple):
    cause: str
    passing: bool = False  # whether the same request may succeed later
    status: int | None = None
    code: str | None = None  # the server's name for its error
    in_settings: bool = False  # no request was made, for the settings are wrong


# Where the server gave no status: words of obstore's and botocore's errors, and what they mean.
_WITHOUT_STATUS = {
    r"certificate|SSLError": Failure("its TLS certificate is not trusted"),
    r"non-partial|RangeNotSupported|NotPartial": Failure("the server does not serve byte ranges"),
    r"dns error|failed to lookup|gaierror": Failure("its host name is not found", True),
    r"refused|EndpointConnectionError": Failure("the server cannot be reached", True),
    r"(?i)timed? ?out[^:_]": Failure("the server does not answer", True),
    r"HttpError|ConnectionClosedError|HTTPClientError|Invalid\w*Response": Failure(
        "the connection broke before the reply was whole", True
    ),
}


def explain(error: Exception) -> Failure:
    """The failure behind an error of obstore or botocore."""
    text = f"{type(error).__name__}: {error}"
    if found := _STATUS.search(text):
        status, code = int(found[1]), (named := _CODE.search(text)) and named[1]
        busy = status in _PASSING_STATUSES or code in _PASSING_CODES
        passing = busy or (status >= 500 and status != _NOT_IMPLEMENTED)
        return Failure(f"the server answers {status} {code or ''}".strip(), passing, status, code)
    text = re.sub(r"\w+://\S+", "", text)  # a store's name may hold any word
    for words, failure in _WITHOUT_STATUS.items():
        if re.search(words, text):
            return failure
    cause = f"its credentials or settings cannot be used ({type(error).__name__})"
    return Failure(cause, in_settings=True)
