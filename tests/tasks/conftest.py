import pytest

from tests.zoo import write_zoo_encoder


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    return write_zoo_encoder(tmp_path_factory.mktemp("zoo"))
