"""`hf:` against a hub on loopback, and against the real one where it can be reached."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import fxsum
from fxsum import FxsumError

GPT2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 10}
GPT2_PARAMS = (10 + 1024) * 8 + 12 * 8 * 8 + 13 * 8 + 2 * 8
FILES = {
    "/me/tiny/resolve/main/config.json": json.dumps(GPT2),
    "/me/tiny/resolve/v2/config.json": json.dumps(GPT2 | {"vocab_size": 11}),
    "/me/tiny/resolve/main/part/config.json": json.dumps(GPT2 | {"vocab_size": 12}),
    "/me/pipeline/resolve/main/model_index.json": json.dumps(
        {"_class_name": "DDPMPipeline", "unet": ["diffusers", "UNet1DModel"]}
    ),
    "/me/pipeline/resolve/main/unet/config.json": json.dumps({"_class_name": "UNet1DModel"}),
    "/me/lora/resolve/main/adapter_config.json": json.dumps(
        {"peft_type": "LORA", "base_model_name_or_path": "me/tiny"}
    ),
    "/me/mirrored/resolve/main/config.json": json.dumps(GPT2),
    "/busy/tiny/resolve/main/config.json": json.dumps(GPT2),
    "/me/broken/resolve/main/config.json": "{",
    "/me/custom/resolve/main/config.json": json.dumps(
        {"model_type": "mine", "auto_map": {"AutoModel": "code.Mine"}}
    ),
}
REFUSALS = {
    "gated": (401, "GatedRepo"),
    "absent": (401, "RepoNotFound"),
    "busy": (503, "Unavailable"),
    "v9": (404, "RevisionNotFound"),
    "mirrored": (404, ""),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.path.startswith("/api/"):  # the client's own housekeeping
            self.send_error(404)
            return b""
        self.server.asked.append(self.path)
        body = FILES.get(self.path, "").encode()
        refusals = [REFUSALS[part] for part in self.path.split("/") if part in REFUSALS]
        status, code = (200, "") if body else [*refusals, (404, "EntryNotFound")][0]
        if self.server.refusals:
            status, body = self.server.refusals.pop(), b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header(
            "X-Repo-Commit", hashlib.sha1(self.path.split("/")[4].encode()).hexdigest()
        )
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def point_at(port, monkeypatch):
    address = f"http://127.0.0.1:{port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path


@pytest.fixture
def hub(cache, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.refusals = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(server.server_port, monkeypatch)
        yield server
        server.shutdown()


@pytest.fixture
def unplug(hub, monkeypatch):
    """A port that is ours and on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield lambda: point_at(closed.getsockname()[1], monkeypatch)


def params(name):
    return fxsum.analyze(fxsum.build(name, infer_inputs=False).model).params


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("hf:me/tiny", 0),
        ("hf:me/mirrored", 0),
        ("hf:me/tiny@v2", 8),
        ("hf:me/tiny/part", 16),
        ("https://huggingface.co/me/tiny", 0),
        ("hf://me/tiny@v2/config.json", 8),
        ("hf.co/me/tiny/raw/main/part/config.json#top", 16),
        ("https://huggingface.co/me/tiny/blob/v2/config.json", 8),
    ],
)
def test_only_the_config_is_fetched(hub, capfd, name, more):
    assert params(name) == GPT2_PARAMS + more
    assert all(path.endswith("config.json") for path in hub.asked)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("me/gated", "is gated. Accept its terms"),
        ("me/absent", "was not found"),
        ("me/busy", "cannot be reached .*HTTP 503"),
        ("busy/tiny", "cannot be reached .*HTTP 503"),  # for all files but its config
        ("me/tiny@v9", "no branch, tag or commit named 'v9'"),
        ("me/adapter", r"has no config\.json"),
        ("me/broken", r"hf:me/broken/config\.json is not valid JSON"),
        ("me/custom", "--trust-remote-code"),
        ("me/two words", "not a repository's name"),
    ],
)
def test_each_refusal_has_its_own_message(hub, name, message):
    with pytest.raises(FxsumError, match=message):
        fxsum.build(f"hf:{name}")
    assert all(path.endswith(".json") for path in hub.asked)


def test_without_a_network_a_cached_config_still_serves(unplug):
    params("hf:me/tiny")
    unplug()
    assert params("hf:me/tiny") == GPT2_PARAMS
    with pytest.raises(FxsumError, match=r"cannot be reached.*Check the network"):
        params("hf:me/other")


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FxsumError, match="HF_HUB_OFFLINE"):
        params("hf:me/tiny")
    assert not hub.asked


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 134_515_008),
        ("google/flan-t5-small", 76_961_152),
        ("openai/whisper-tiny", 37_760_640),
        ("timm/resnet18.a1_in1k", 11_689_512),
    ],
)
def test_real_configs_give_the_published_count(cache, name, count):
    try:
        model, args, kwargs = fxsum.build(f"hf:{name}")
    except FxsumError as error:
        if any(word in str(error) for word in ("cannot be reached", "OFFLINE", "HTTP 403")):
            pytest.skip(f"the Hugging Face Hub is out of reach: {error}")
        raise
    report = fxsum.analyze(model, args=args, kwargs=kwargs)
    assert report.params == count
    assert report.macs > 0
    assert [each.name for each in cache.glob("*/snapshots/*/*")] == ["config.json"]


@pytest.mark.parametrize("status", [429, 503])
def test_one_refusal_is_tried_again(hub, status):
    hub.refusals += [status] * 3  # the probe, the client's first try, and its first retry
    assert params("hf:me/tiny") == GPT2_PARAMS


@pytest.mark.filterwarnings("ignore")
def test_a_cached_pipeline_opens_offline(hub, monkeypatch):
    pytest.importorskip("diffusers")
    online = params("hf:me/pipeline")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert params("hf:me/pipeline") == online > 0


def test_an_adapter_finds_its_base(hub):
    pytest.importorskip("peft")
    assert params("hf:me/lora") == GPT2_PARAMS + 8 * (8 + 24)
