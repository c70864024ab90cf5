import pytest

from rllib_lite.config.sections.offline import OfflineConfig
from rllib_lite.offline import logs_of
from rllib_lite.offline.base import LogRequirements


@pytest.fixture
def write(tmp_path):
    """Saves lines of text under a name in the test's folder, and returns the path as text."""

    def write_lines(*lines, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(lines) + "\n", "utf-8")
        return str(path)

    return write_lines


@pytest.fixture
def read_pieces(tmp_path):
    """Reads `offline.data` in the spaces that its first table suggests."""

    def read(data, policy_columns=None, **columns):
        readers = logs_of(OfflineConfig(data=data, columns=columns), policy_columns)
        wanted = LogRequirements(readers[0].spaces(), masks=False, rewards=True)
        scratch = tmp_path / "scratch"
        return [piece for reader in readers for piece in reader.pieces(wanted, scratch)]

    return read
