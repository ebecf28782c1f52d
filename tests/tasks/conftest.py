import functools
import http.server
import threading
from types import SimpleNamespace

import pytest
from sample_data import write_bert, write_llama


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A server on loopback for the files in `mirror.folder`."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    folder = tmp_path / "mirror"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(folder=folder, url=f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


@pytest.fixture(autouse=True)
def offline_hub(monkeypatch):
    """The library reads HF_HUB_OFFLINE only once, perhaps before it was set."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def bpe(llama):
    from qgrad.tasks.models.hugging_face import tokenizer_of

    return tokenizer_of(str(llama))


@pytest.fixture(scope="session")
def tokenizer(bert):
    from qgrad.tasks.models.hugging_face import tokenizer_of

    return tokenizer_of(str(bert))
