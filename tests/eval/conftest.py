import pytest

from support.serving import ChatService, running


@pytest.fixture(scope="module")
def server():
    service = ChatService(None)
    with running(service.app) as url:
        yield service, url
