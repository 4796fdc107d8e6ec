"""Posts text to a webhook, in the form that Slack takes. No error quotes the URL."""

import html
import http.client
import json
import re
import urllib.error
import urllib.request

from raytrain.records.formatting import printable
from raytrain.redaction import without_secrets

CHARACTERS = 2500
REQUEST_SECONDS = 10.0

# After these, a chat service may see a mention, a channel, a link or a bare domain.
_STARTS_MARKUP = re.compile(r"[@#]|:(?=[^\s\d])|\](?=\()|\.(?=[^\W\d]{2})")
_ZERO_WIDTH_SPACE = "\u200b"


class Undelivered(Exception):
    """The webhook has not taken a message."""

    def __init__(self, reason: str, may_pass: bool) -> None:
        super().__init__(reason)
        self.may_pass = may_pass


def as_plain_text(text: str) -> str:
    """`text` in a form that reads the same, and that can become neither a mention nor a link."""
    text = printable(without_secrets(text))
    text = text if len(text) <= CHARACTERS else f"{text[:CHARACTERS]} ..."
    return html.escape(_STARTS_MARKUP.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text), quote=False)


def post(url: str, text: str) -> None:
    """Send one message. Raises `Undelivered`."""
    plain = {"mrkdwn": False, "link_names": False, "unfurl_links": False, "unfurl_media": False}
    body = json.dumps({"text": as_plain_text(text), **plain}).encode()
    try:
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=REQUEST_SECONDS) as answer:
            if answer.url != url:  # urllib follows a redirect without the message.
                raise Undelivered("it redirects to another URL", may_pass=False)
    except urllib.error.HTTPError as error:
        may_pass = error.code in (408, 429) or error.code >= 500
        raise Undelivered(f"it answered with status {error.code}", may_pass) from None
    except OSError as error:
        cause = getattr(error, "reason", error)
        reason = getattr(cause, "strerror", None) or type(cause).__name__
        raise Undelivered(f"it cannot be reached ({reason})", may_pass=True) from None
    except (http.client.HTTPException, ValueError) as error:
        raise Undelivered(
            f"its URL or answer is malformed ({type(error).__name__})", False
        ) from None
