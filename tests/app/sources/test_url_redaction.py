"""Redaction of credentials. These tests parse URLs, and open none."""

from urllib.parse import unquote, urlsplit

import numpy as np
import pytest

from gazecaps.app.sources.url_redaction import escape_credentials, redact_url, redact_urls

URL_TEMPLATES = [
    "rtsp://me:{}@127.0.0.1/door",
    "rtsp://me:{}@127.0.0.1:554",
    "http://me:{}@[::1]:80/video?size=2",
    "rtsp://127.0.0.1:554/user=me_password={}_channel=1_stream=0.sdp",
    "rtsp://127.0.0.1/loginuse=me&loginpas={}",
    "rtsp://127.0.0.1/0/me:{}/main",
    "rtsp://127.0.0.1/me/{}/stream1",
    "rtsp://127.0.0.1:7447/{}",
    "http://127.0.0.1/video.cgi?u=me&p={}",
]


def generate_password(rng, delimiters):
    """Join "zq" and "98765" fragments with random `delimiters`."""
    fragments = [rng.choice(["Zq", "zq", "98765"]) for _ in range(rng.integers(1, 4))]
    prefix = "".join(fragment + rng.choice(list(delimiters)) for fragment in fragments)
    return prefix + rng.choice(["zq", "98765"])


@pytest.mark.parametrize("template", URL_TEMPLATES)
def test_redaction_removes_every_password_fragment(template):
    rng = np.random.default_rng(0)
    is_in_credentials = "{}@" in template
    delimiters = "/# ?:=&@" if is_in_credentials else "/# ?:=&"
    for _ in range(300):
        url = template.format(generate_password(rng, delimiters))
        redacted = redact_url(url)
        if is_in_credentials:
            redacted += redact_urls(f"Path '{url}' is missing.")
        assert "zq" not in redacted.lower(), url
        assert "98765" not in redacted, url


def test_escaping_preserves_host_and_password_with_delimiters():
    rng = np.random.default_rng(0)
    for _ in range(100):
        password = "zq" + generate_password(rng, "/# ?")
        url = f"rtsp://me:{password}@127.0.0.1:554/door"
        parts = urlsplit(escape_credentials(url))
        assert parts.hostname == "127.0.0.1"
        assert parts.path == "/door"
        assert unquote(parts.password) == password
        assert redact_url(url) == "rtsp://127.0.0.1:554/door"


@pytest.mark.parametrize(
    "url",
    ["rtsp://localhost:554/Streaming/Channels/101", "http://localhost/axis-cgi/mjpg/video.cgi"],
)
def test_url_without_credentials_is_unchanged(url):
    assert redact_url(url) == escape_credentials(url) == redact_urls(url) == url


@pytest.mark.parametrize(
    "arguments",
    [
        ("plot", "rtsp://me:zq", "zq@127.0.0.1/door"),
        ("plot", "rtsp://127.0.0.1/user=me&password=zq zq"),
        ("plot", "me:zq/zq zq@127.0.0.1/door"),
    ],
)
def test_usage_error_omits_password(run_cli, arguments):
    status, _, (error,) = run_cli(*arguments)
    assert status == 2
    assert "zq" not in error
