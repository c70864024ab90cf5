"""Where the credentials for a bucket come from: the AWS_* variables, or an AWS profile."""

import os
import threading
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from rllib_lite.base.import_strings import require_extra
from rllib_lite.errors import InputError, StoreError
from rllib_lite.errors.redaction import hide

_VARIABLES = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
"""Each of these sets is enough for obstore, which renews all but the first by itself."""
_PROFILE_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "credentials", "AWS_CONFIG_FILE": "config"}
_ASK_AGAIN = timedelta(minutes=6)
"""obstore asks for credentials when they have five minutes left, so it does once a minute."""


def store_options(bucket: str, variables: Mapping[str, str]) -> dict[str, Any]:
    """What obstore's `S3Store` needs beside the AWS_* `variables`, which it reads by itself."""
    is_public = variables.get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1")
    if is_public or any(variables.keys() >= set(names) for names in _VARIABLES):
        return {}
    may_ask_ec2 = variables.get("AWS_EC2_METADATA_DISABLED", "").lower() == "false"
    if _has_profiles(variables):
        profile = Profile()
        if profile.has_credentials():
            return {"credential_provider": profile, **profile.settings(variables)}
    if may_ask_ec2:  # Given no credentials, obstore asks the cloud's metadata address.
        return {}
    raise InputError(
        f"s3://{bucket} needs credentials; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
        "AWS_SECRET_ACCESS_KEY. To take an EC2 instance's role from its metadata address, set "
        "AWS_EC2_METADATA_DISABLED=false"
    )


def _has_profiles(variables: Mapping[str, str]) -> bool:
    if "AWS_PROFILE" in variables:
        return True
    usual = Path(os.path.expanduser("~/.aws"))  # noqa: PTH111 - pathlib's raises without a home.
    paths = [Path(variables.get(name, usual / file)) for name, file in _PROFILE_FILES.items()]
    return any(path.is_file() for path in paths)


class Profile:
    """obstore's credential provider for an AWS profile: keys, SSO, a role or a process.

    botocore renews temporary credentials before they expire.
    """

    def __init__(self) -> None:
        require_extra("s3", "botocore")
        import botocore.session

        self._session = botocore.session.Session()
        self._lock = threading.Lock()
        self._name = os.environ.get("AWS_PROFILE") or "default"
        self.failure: str | None = None
        """Why the last call gave no credentials. obstore does not pass our error on."""

    def has_credentials(self) -> bool:
        """Raises `InputError` if the profile that the user named cannot give any."""
        try:
            # It is last in botocore's chain, and would ask the cloud's metadata address.
            self._session.get_component("credential_provider").remove("iam-role")
            if self._session.get_credentials():
                return True
        except Exception as error:
            raise InputError(self._failure(error)) from None
        return False

    def settings(self, variables: Mapping[str, str]) -> dict[str, str]:
        """The profile's region and endpoint, unless `variables` set them."""
        config = self._session.get_scoped_config()
        settings = {}
        if "region" in config and not variables.keys() & {"AWS_REGION", "AWS_DEFAULT_REGION"}:
            settings["region"] = config["region"]
        if "endpoint_url" in config and not any(n.startswith("AWS_ENDPOINT") for n in variables):
            settings["endpoint"] = config["endpoint_url"]
        return settings

    def __call__(self) -> dict[str, Any]:
        try:
            with self._lock:
                credentials = self._session.get_credentials().get_frozen_credentials()
        except Exception as error:
            self.failure = self._failure(error)
            raise StoreError(self.failure) from None
        self.failure = None
        hide(credentials.secret_key)
        return {
            "access_key_id": credentials.access_key,
            "secret_access_key": credentials.secret_key,
            "token": credentials.token,
            "expires_at": datetime.now(UTC) + _ASK_AGAIN,
        }

    def _failure(self, error: Exception) -> str:
        """Only the kind of error, since a credential process may print anything."""
        return (
            f"the AWS profile {self._name} gives no credentials ({type(error).__name__}). Check "
            "AWS_PROFILE, or log in again with `aws sso login`"
        )
