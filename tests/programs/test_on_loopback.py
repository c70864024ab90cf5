"""Runs the tests of `with_sdks.py` in a network namespace, and watches where they send packets.

The OpenAI Agents SDK sends traces to OpenAI by default, so those tests never run outside it.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_the_sdks_and_the_examples_work_and_stay_on_loopback():
    tests = [sys.executable, "-m", "pytest", "-v", str(Path(__file__).with_name("with_sdks.py"))]
    namespace = ["unshare", "--map-root-user", "--net"]
    output = subprocess.check_output([*namespace, sys.executable, "-m", "wiretap", *tests])
    status, destinations, listeners = json.loads(output)
    assert status == 0
    assert destinations == listeners == ["127.0.0.1"]
