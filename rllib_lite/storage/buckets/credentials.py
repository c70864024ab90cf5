"""Where the credentials for a bucket come from: the AWS_* variables, or an AWS profile.

obstore reads the variables itself, and botocore reads a profile for it. An EC2 instance's metadata
address is asked only if the user has chosen that.
"""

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
"""Sets of variables that each give obstore credentials. It renews all but the first by itself."""
_PROFILE_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "credentials", "AWS_CONFIG_FILE": "config"}
_ASK_AGAIN = timedelta(minutes=6)
"""The lifetime that we report for a profile's credentials.

obstore asks again when five minutes are left, and so once a minute.
"""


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
    aws_folder = Path(os.path.expanduser("~/.aws"))  # noqa: PTH111 - pathlib's needs a home.
    paths = [Path(variables.get(name, aws_folder / file)) for name, file in _PROFILE_FILES.items()]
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
        """Whether the profile has credentials. Raises `InputError` if reading it fails."""
        try:
            # The last provider in botocore's chain would ask the cloud's metadata address.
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
        has_endpoint = any(name.startswith("AWS_ENDPOINT") for name in variables)
        if "endpoint_url" in config and not has_endpoint:
            settings["endpoint"] = config["endpoint_url"]
        return settings

    def __call__(self) -> dict[str, Any]:
        """The present credentials, in the form that obstore takes."""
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
        """A message with only the type of `error`: a credential process may print anything."""
        return (
            f"the AWS profile {self._name} gives no credentials ({type(error).__name__}). Check "
            "AWS_PROFILE, or log in again with `aws sso login`"
        )
