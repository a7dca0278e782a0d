import pytest
import veduta


@pytest.fixture(scope="session")
def dataset(stripes):
    return veduta.read_labelled(stripes)


@pytest.fixture(scope="session")
def model(dataset):
    return veduta.SceneClassifier().fit(dataset.paths, dataset.labels).model_


@pytest.fixture
def page_path(tmp_path):
    return tmp_path / "page.html"
