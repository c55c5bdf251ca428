import pytest

from cbmtune.cluster.storage.uris import open_store


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return open_store(
        request.getfixturevalue("s3_uri") if request.param == "s3" else tmp_path / "a"
    )
