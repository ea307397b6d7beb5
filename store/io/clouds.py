"""obstore's client for a URL, with the user's credentials or with none.

Every cloud's client asks an instance metadata address for credentials when it finds no others. Off
that cloud the address is someone else's. So a client is either told where its credentials are, or
is given empty ones, unless the user turns the address on.
"""

import functools
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from tailrace.store.io.forks import fresh_obstore

_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "NO_GCE_CHECK")
_GOOGLE_CREDENTIALS = (
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BEARER_TOKEN",
)
_GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"
# obstore's name for each kind of credentials, and the variables that show that it is meant.
_AZURE_CREDENTIALS = {
    "bearer_token": ("AZURE_STORAGE_TOKEN",),
    "access_key": ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY"),
    "workload_identity": ("AZURE_FEDERATED_TOKEN_FILE",),
    "client_secret": ("AZURE_CLIENT_SECRET", "AZURE_STORAGE_CLIENT_SECRET"),
    "sas_token": ("AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_SAS_TOKEN"),
    "azure_cli": ("AZURE_USE_AZURE_CLI",),
}
_ONCE = {"max_retries": 0}
HOW_TO_SIGN_IN = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. To use an EC2 "
    "instance's role, set AWS_EC2_METADATA_DISABLED=false.",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS. To use a Google Cloud machine's own account, set "
    "NO_GCE_CHECK=false.",
    "az": "Set AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY. To use an Azure machine's "
    "own identity, set AZURE_CREDENTIAL_TYPE=managed_identity.",
}


@dataclass(frozen=True)
class Bucket:
    """A bucket, a container or a web server."""

    make: Callable[..., Any]  # an obstore store, from obstore's options
    signed: bool  # whether its requests carry credentials
    certificates: str | None = None  # a file of further authorities to trust

    def client(self, options: Mapping[str, Any] | None = None, **more: Any) -> Any:
        """A new obstore store, with these of its `client_options`, and `more` keywords."""
        # Only an address that the user gave can be http.
        options = {"allow_http": True, **(options or {})}
        if self.certificates:
            options["root_certificate"] = Path(self.certificates).expanduser().read_bytes()
        return self.make(client_options=options, **more)

    # Neither tries again by itself: `ObjectFiles` must know when an upload is repeated.

    @functools.cached_property
    def reader(self) -> Any:
        return self.client({"timeout": "1h", "read_timeout": "30s"}, retry_config=_ONCE)

    @functools.cached_property
    def writer(self) -> Any:
        """It has no `read_timeout`, which would count the whole upload as silence."""
        return self.client({"timeout": "15m"}, retry_config=_ONCE)


def find_bucket(scheme: str, name: str) -> Bucket:
    """One for each process, as a fork must not share connections, and for each environment."""
    variables = [item for item in os.environ.items() if item[0].startswith(_VARIABLES)]
    return _find_bucket(scheme, name, os.getpid(), tuple(sorted(variables)))


@functools.cache  # none is dropped: a fork that closed a connection would close its parent's
def _find_bucket(scheme: str, name: str, pid: int, variables: object) -> Bucket:
    if scheme.startswith("http"):
        client = functools.partial(fresh_obstore().HTTPStore, url=f"{scheme}://{name}")
        return Bucket(client, signed=False)
    return {"s3": _amazon, "gs": _google, "az": _azure}[scheme](name)


def _amazon(name: str) -> Bucket:
    """obstore reads no AWS profile and follows no bucket to its region, so botocore finds both."""
    import botocore.session
    from botocore.config import Config
    from botocore.configprovider import ConfiguredEndpointProvider
    from botocore.exceptions import ClientError

    log = logging.getLogger("botocore")
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)  # at DEBUG it prints each request's key id and session token
    session = botocore.session.Session()
    if not _is_set("AWS_EC2_METADATA_DISABLED", "false"):
        session.get_component("credential_provider").remove("iam-role")
    session.set_config_variable("defaults_mode", "legacy")  # "auto" asks the metadata address too
    credentials = None if _is_set("AWS_SKIP_SIGNATURE", "true") else session.get_credentials()
    config = Config(
        signature_version=None if credentials else botocore.UNSIGNED,
        retries={"total_max_attempts": 1},
        connect_timeout=5,
        region_name=os.environ.get("AWS_REGION"),
    )
    s3 = session.create_client("s3", config=config)
    try:
        reply = s3.head_bucket(Bucket=name)
    except ClientError as refusal:  # which names the region too
        reply = refusal.response
    region = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
    options = {"region": region or s3.meta.region_name, "disable_bulk_delete": True}
    endpoints = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3")
    if endpoint := endpoints.provide():
        options["endpoint"] = endpoint.rstrip("/")

    def keys() -> dict[str, Any]:
        # botocore renews them a quarter of an hour before they end.
        now = credentials.get_frozen_credentials() if credentials else None
        key, secret, token = now[:3] if now else ("", "", None)
        until = datetime.now(UTC) + timedelta(minutes=10)
        return {
            "access_key_id": key,
            "secret_access_key": secret,
            "token": token,
            "expires_at": until,
        }

    client = functools.partial(
        fresh_obstore().S3Store,
        name,
        credential_provider=keys,
        skip_signature=not credentials,
        **options,
    )
    return Bucket(client, bool(credentials), session.get_config_variable("ca_bundle"))


def _google(name: str) -> Bucket:
    given = any(map(os.environ.get, _GOOGLE_CREDENTIALS))
    if given or Path(_GCLOUD_LOGIN).expanduser().exists() or _is_set("NO_GCE_CHECK", "false"):
        return Bucket(functools.partial(fresh_obstore().GCSStore, name), signed=True)
    return _unsigned(fresh_obstore().GCSStore, name)


def _azure(name: str) -> Bucket:
    """With its kind named, credentials that are incomplete are an error and not a fall-back."""
    named = os.environ.get("AZURE_CREDENTIAL_TYPE", "auto")
    kinds = [kind for kind, names in _AZURE_CREDENTIALS.items() if any(map(os.environ.get, names))]
    kind = next(iter(kinds), None) if named in ("auto", "") else named
    store = fresh_obstore().AzureStore
    if kind:
        return Bucket(functools.partial(store, name, credential_type=kind), signed=True)
    return _unsigned(store, name)


def _unsigned(store: Any, name: str) -> Bucket:
    def nothing() -> dict[str, Any]:
        return {"token": "", "expires_at": None}

    client = functools.partial(store, name, credential_provider=nothing, skip_signature=True)
    return Bucket(client, signed=False)


def _is_set(variable: str, value: str) -> bool:
    return os.environ.get(variable, "").lower() == value
