"""Removal of credentials from stream URLs before they are displayed or stored."""

import re
from urllib.parse import quote

_REDACTED = "***"
_HOST_AND_PORT = re.compile(r"(?:\[[^]]*]|[\w.*-]*)(?::\d*)?(?=[/?#]|$)")
_QUERY_PARAMETER = re.compile(r"\?.*=|/.*(pass\w*|pwd)=", re.IGNORECASE)
_URL_IN_TEXT = re.compile(r"[a-z][a-z0-9+]{2,}:/(?:.*@)?\S*?(?=[.,:)'\"]*(?:\s|$))", re.IGNORECASE)
_CREDENTIALS_WITHOUT_SCHEME = re.compile(r"\b\w[\w.-]+:[^\\\s][^\\@]*@")
_SAFE_FILE_SEGMENT = re.compile(r"[^=:;&@]*")
# IP cameras put passwords in any path segment, so segments are checked against an allow list.
_SAFE_CAMERA_SEGMENT = re.compile(
    r"(?:(?:api|av|axis|back|bin|cam|camera|cgi|ch|channels?|desk|door|face|feed|flv|front|h|hd"
    r"|high|hls|index|jpe?g|live|low|m|main|media|mjpe?g|mkv|mp|onvif|play|playlist|preview"
    r"|profile|realmonitor|rtsp|sd|sdp|stream|streaming|sub|test|track|ts|u|unicast|video|web|webm"
    r"|\d{1,3}(?!\d))[._-]?){0,6}",
    re.IGNORECASE,
)


def is_url(name: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", name) is not None


def redact_url(url: str, is_file: bool = False) -> str:
    """Remove the credentials and query of `url`, and mask path segments that may be secret.

    Unless `is_file` is true, only segments that consist of common words are kept.

    >>> redact_url("rtsp://me:p@ss@localhost:8554/door?pwd=P@ss")
    'rtsp://localhost:8554/door'
    >>> redact_url("rtsp://me:wh/y #not@localhost/0/me/secret/main")
    'rtsp://localhost/0/***/***/main'
    >>> redact_url("https://localhost/study/ann.webm?token=secret", is_file=True)
    'https://localhost/study/ann.webm'
    """
    scheme, remainder = re.split(":/+", url, maxsplit=1)
    host_index = _find_host_index(remainder)
    if host_index is None:
        return f"{scheme}://{_REDACTED}"
    host_and_path = re.split(r"[?#]", remainder[host_index:])[0]
    host, *segments = host_and_path.split("/")
    safe_segment = _SAFE_FILE_SEGMENT if is_file else _SAFE_CAMERA_SEGMENT
    masked = [segment if safe_segment.fullmatch(segment) else _REDACTED for segment in segments]
    return f"{scheme}://" + "/".join([host, *masked])


def escape_credentials(url: str) -> str:
    """Percent-encode the delimiters in the credentials of `url`, which FFmpeg would misparse.

    >>> escape_credentials("rtsp://me:a/b #c@localhost/door")
    'rtsp://me:a%2Fb%20%23c@localhost/door'
    """
    scheme, remainder = url.split("://", 1)
    host_index = _find_host_index(remainder) or 0
    credentials = re.sub("[/?# ]", lambda match: quote(match[0], safe=""), remainder[:host_index])
    return f"{scheme}://{credentials}{remainder[host_index:]}"


def redact_urls(message: str) -> str:
    """Redact every URL in `message`, including malformed ones.

    >>> redact_urls("rtsp:/me:my secret@localhost is no file")
    'rtsp://localhost is no file'
    >>> redact_urls("me:secret@localhost is no file")
    'localhost is no file'
    """
    message = _URL_IN_TEXT.sub(lambda match: redact_url(match[0]), message)
    return _CREDENTIALS_WITHOUT_SCHEME.sub("", message)


def _find_host_index(remainder: str) -> int | None:
    """Return the start index of the host in a URL without its scheme, or None if ambiguous.

    An "@" may end the credentials, or be part of the password, the path or the query.
    """
    indices = [0, *(match.end() for match in re.finditer("@", remainder))]
    candidates = []
    for index in indices:
        user_name = remainder[:index].partition(":")[0]
        if _HOST_AND_PORT.match(remainder, index) and "/" not in user_name:
            candidates.append(index)
    if len(candidates) > 1:
        candidates = [i for i in candidates if not _QUERY_PARAMETER.search(remainder[:i])]
    return candidates[0] if len(candidates) == 1 else None
