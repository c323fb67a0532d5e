import pytest

from tests.envs.sql.clinic import create


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return create(tmp_path_factory.mktemp("clinic") / "clinic.sqlite")
