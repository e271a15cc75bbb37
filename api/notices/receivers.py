"""Where notices go. A receiver's URL may be a secret, so no error or log here holds any part of it."""

import base64
import logging
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import cached_property
from typing import Protocol

import httpx
from standardwebhooks import Webhook

from firstcause.api.notices import text
from firstcause.api.notices.notice import Notice
from firstcause.eventstore.errors import Refused

_TIMEOUT_S = 15
_SHORTEST_KEY = 24
_BUSY = (408, 429, 502, 503, 504)
_LIBRARIES = ("apprise", "httpcore", "httpx", "oauthlib", "requests_oauthlib", "urllib3")

log = logging.getLogger("firstcause.notices")
_handling_a_url = ContextVar("handling_a_url", default=False)


class Undelivered(Exception):
    def __init__(self, problem: str, *, may_be_the_notice: bool = False, retry_after_s: float = 0) -> None:
        super().__init__(problem)
        self.may_be_the_notice = may_be_the_notice
        """The receiver may be well, and unable to take just this notice."""
        self.retry_after_s = retry_after_s


class Receiver(Protocol):
    def send(self, notice: Notice) -> None:
        """Returns once the receiver has accepted it, or raises `Undelivered`."""


def receiver_at(url: str, name: str, secret: str | None) -> Receiver:
    if url.lower().startswith(("http://", "https://")):
        return WebhookReceiver(url, name, secret)
    return AppriseReceiver(url, name)


class WebhookReceiver:
    def __init__(self, url: str, name: str, secret: str | None) -> None:
        parsed = web_url(url)
        if parsed is None:
            raise Refused("invalid_request", f"{name} is not a valid http(s) URL")
        self._url, self._signers = parsed, _signers(secret)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """Loading the trusted certificates takes far longer than sending a notice."""
        return httpx.create_ssl_context()

    def send(self, notice: Notice) -> None:
        body, now = notice.model_dump_json(), datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": notice.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signer.sign(notice.id, now, body) for signer in self._signers),
        }
        try:
            # The answer's body is never read, so it can be neither endless nor quoted.
            with (
                _libraries_muted(),
                httpx.stream(
                    "POST",
                    self._url,
                    content=body,
                    headers=headers,
                    timeout=_TIMEOUT_S,
                    follow_redirects=False,
                    verify=self._tls,
                ) as answer,
            ):
                status, wait = answer.status_code, answer.headers.get("retry-after", "")
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise Undelivered(f"it gave no answer ({type(error).__name__})") from None
        if 300 <= status < 400:
            raise Undelivered(f"it answered {status}, and a redirect is not followed")
        if not 200 <= status < 300:
            raise Undelivered(
                f"it answered {status}",
                may_be_the_notice=status not in _BUSY,
                retry_after_s=int(wait) if re.fullmatch("[0-9]{1,9}", wait) else 0,
            )


class AppriseReceiver:
    def __init__(self, url: str, name: str) -> None:
        if "://" not in url:
            raise Refused("invalid_request", f"{name} is not a URL, such as https://... or slack://...")
        try:
            import apprise
        except ModuleNotFoundError:
            advice = f"{name} is not http(s), so it needs the extra notify: pip install 'firstcause[notify]'"
            raise Refused("invalid_request", advice) from None
        asset = apprise.AppriseAsset(
            app_id="firstcause",
            app_desc="firstcause",
            app_url="",
            image_url_mask="",
            image_url_logo="",
            async_mode=False,
            http_redirects=False,
            interpret_emojis=False,
        )
        self._apprise = apprise.Apprise(asset=asset)
        with _libraries_muted():
            # `add` would split a string at its commas and spaces.
            service = apprise.Apprise.instantiate(url, asset=asset)
            if service is None or not self._apprise.add(service):
                raise Refused("invalid_request", f"{name} is not a URL that Apprise can use")

    def send(self, notice: Notice) -> None:
        kind = "failure" if notice.type in ("run.failed", "write.repeated") else "warning"
        with _libraries_muted():
            sent = self._apprise.notify(text.body_of(notice), text.title_of(notice), kind, body_format="text")
        if not sent:
            raise Undelivered("Apprise could not deliver to it", may_be_the_notice=True)


def web_url(url: str) -> httpx.URL | None:
    with suppress(httpx.InvalidURL, UnicodeError):
        parsed = httpx.URL(url)
        # httpx does not refuse a character that no host has, but writes it with a percent sign.
        has_host = parsed.host and "%" not in parsed.host
        if parsed.scheme in ("http", "https") and has_host and (parsed.port or 0) < 2**16:
            return parsed
    return None


def _signers(secret: str | None) -> list[Webhook]:
    """Several secrets, parted by spaces, give a signature each. That lets a receiver change over."""
    try:
        # The library's own reading drops every character that is not base64, and so shortens a passphrase.
        encoded = [each.removeprefix("whsec_").rstrip("=") for each in (secret or "").split()]
        keys = [base64.b64decode(each + "=" * (-len(each) % 4), validate=True) for each in encoded]
    except ValueError:
        keys = []
    if not (keys and all(keys)):
        raise Refused(
            "invalid_request",
            "a webhook is signed, so FIRSTCAUSE_WEBHOOK_SECRET must hold a key in base64, "
            "such as `openssl rand -base64 32` prints",
        )
    if min(map(len, keys)) < _SHORTEST_KEY:
        log.warning("The key that signs webhooks is weak: it should have at least %d bytes.", _SHORTEST_KEY)
    return [Webhook(key) for key in keys]


@contextmanager
def _libraries_muted() -> Iterator[None]:
    """These libraries log the URLs that they request. What they log for the rest of the program stays."""
    import httpcore  # noqa: F401  # httpx imports it late, and its loggers must exist by now

    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] in _LIBRARIES:
            logging.getLogger(name).addFilter(_is_about_something_else)
    token = _handling_a_url.set(True)
    try:
        yield
    finally:
        _handling_a_url.reset(token)


def _is_about_something_else(_: logging.LogRecord) -> bool:
    return not _handling_a_url.get()
