import hashlib
import http.server
import os
import shutil
import ssl
import subprocess
import sys
import threading

import pytest

import nbtensor as mx
from nbtensor.core.errors import FormatError
from nbtensor.gluon.utils import download

DIGEST = hashlib.sha1(b"good").hexdigest()
GOOD, WRONG, CUT_SHORT, BUSY = (200, 4, b"good"), (200, 4, b"evil"), (200, 4, b"go"), (503, 0, b"")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, length, content = self.server.replies.pop(0)
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(content)


@pytest.fixture
def serve(monkeypatch):
    """Starts a server on loopback with a list of replies, which it empties, and returns its URL."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda _: None)  # between tries
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)

    def serve(replies, tls=None):
        server.replies = replies
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}/data.bin?key=a/b"

    with server:
        yield serve
        server.shutdown()


def test_the_name_comes_from_the_url_or_the_path(serve, tmp_path, monkeypatch):
    url, nested = serve([GOOD, GOOD]), tmp_path / "a" / "b"
    monkeypatch.chdir(tmp_path)
    assert download(url) == "data.bin" and download(url, nested, sha1_hash=DIGEST.upper()) == str(nested)
    assert nested.read_bytes() == (tmp_path / "data.bin").read_bytes() == b"good"
    (tmp_path / "usual").touch()
    assert nested.stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize(
    ("options", "content"), [({}, b"old"), ({"overwrite": True}, b"good"), ({"sha1_hash": DIGEST}, b"good")]
)
def test_a_present_file_is_kept_unless_it_is_unwanted(serve, tmp_path, options, content):
    (tmp_path / "data.bin").write_bytes(b"old")
    download(serve([GOOD]), tmp_path, **options)
    assert (tmp_path / "data.bin").read_bytes() == content


@pytest.mark.parametrize(
    ("reply", "digest", "error"), [(BUSY, None, OSError), (CUT_SHORT, None, OSError), (WRONG, DIGEST, FormatError)]
)
def test_failures_are_retried_and_change_nothing(serve, tmp_path, reply, digest, error):
    replies, target = [*[reply] * 5, GOOD], tmp_path / "data.bin"
    url = serve(replies)
    target.write_bytes(b"old")
    with pytest.raises(error):
        download(url, target, True, digest, retries=2)
    assert len(replies) == 3 and target.read_bytes() == b"old" and os.listdir(tmp_path) == ["data.bin"]
    download(url, target, True, digest, retries=2)
    assert target.read_bytes() == b"good"


@pytest.mark.skipif(not shutil.which("openssl"), reason="makes a certificate")
def test_certificates_are_checked_unless_that_is_turned_off(serve, tmp_path):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -keyout key -out certificate"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    url = serve([GOOD], tls)
    with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
        download(url, tmp_path, retries=0)
    with pytest.warns(Warning, match="Unverified"):
        download(url, tmp_path, verify_ssl=False)
    assert (tmp_path / "data.bin").read_bytes() == b"good"


def test_only_fetching_needs_the_extra(serve, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pooch", None)
    url = serve([])
    with pytest.raises(mx.MXNetError, match=r"nbtensor\[download\]"):
        download(url, tmp_path / "new" / "file")
    assert not os.listdir(tmp_path)
    (tmp_path / "data.bin").write_bytes(b"good")
    assert download(url, tmp_path, sha1_hash=DIGEST) == str(tmp_path / "data.bin")


def test_an_unknown_scheme_is_refused(tmp_path):
    with pytest.raises(mx.MXNetError, match="url must start with"):
        download("data.bin", tmp_path)
