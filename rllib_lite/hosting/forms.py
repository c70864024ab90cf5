"""Taking a credential back out of Prefect's database, when a user has typed one into a form.

Prefect stores a form before our code sees it, so all that we can do is write over it.
"""

import contextlib
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.runtime import flow_run

from rllib_lite.arguments.credentials import credentials_in
from rllib_lite.arguments.placeholders import texts_in
from rllib_lite.config.yaml_text import parse_yaml
from rllib_lite.errors import InputError
from rllib_lite.errors.redaction import MASK


def mask_credentials_in_form() -> None:
    """Replace each credential among the current flow run's stored parameters by a mask.

    The run is then refused when its config is loaded.
    """
    parameters: dict[str, Any] = dict(flow_run.parameters)
    for field in ("overrides", "grid", "space"):
        if field in parameters:
            parameters[field] = [line and _masked(line) for line in parameters[field]]
    if parameters != flow_run.parameters:
        with contextlib.suppress(Exception), get_client(sync_client=True) as client:
            client.update_flow_run(UUID(flow_run.id), parameters=parameters)


def _masked(line: str) -> str:
    """The line KEY=VALUE, with a mask for its whole value if that holds a credential."""
    setting, _, text = line.partition("=")
    try:
        value = parse_yaml(text, setting)
    except InputError:
        value = text
    for key, argument in texts_in(value, tuple(setting.strip().split("."))):
        if any(credentials_in(key, argument)):
            return f"{setting}={MASK}"
    return line
