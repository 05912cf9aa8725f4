"""A client for any OpenAI-compatible service: a teacher, a judge, a summariser or a vLLM server."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from ..data.errors import UserError
from ..data.settings import Settings
from .errors import Outage

if TYPE_CHECKING:
    from openai import APIStatusError, AsyncOpenAI

_TOO_LONG = re.compile(r"context[ _](length|window|size)|maximum model length|prompt is too long", re.IGNORECASE)
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")
_NOT_A_VARIABLE = "must be the name of an environment variable, in capitals, and never the key itself"


def check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must start with http:// or https://, as in http://127.0.0.1:8000/v1")
    if "@" in parts.netloc or parts.query:
        raise ValueError("must hold no password or query, since it is saved with the run. Use api_key_env for a key.")
    return url.rstrip("/")


def _check_variable(name: str) -> str:
    if not _VARIABLE.fullmatch(name):
        raise ValueError(_NOT_A_VARIABLE)
    return name


BaseUrl = Annotated[str, AfterValidator(check_url)]
KeyVariable = Annotated[str, AfterValidator(_check_variable)]


class Connection(Settings):
    api_key_env: KeyVariable | None = None
    """The environment variable that holds the key. Without it no key is sent, not even `OPENAI_API_KEY`."""
    timeout: float = Field(600, gt=0)
    """Seconds to wait for one reply."""
    retries: int = Field(4, ge=0, le=20)
    """Further attempts, with growing pauses, after a lost connection, a rate limit or a server error."""


class EndpointSettings(Connection):
    """An OpenAI-compatible service."""

    url: BaseUrl
    """The base URL, usually ending in `/v1`."""
    model: str
    """The model's name there."""


class NotFound(UserError):
    """The service has no such route or model."""


class Refused(Outage):
    """The service is up, and would not take this request."""


class PromptTooLong(Refused):
    """The request does not fit the context of the service's model."""


def read_key(variable: str) -> str:
    if not _VARIABLE.fullmatch(variable):
        raise UserError(f"A key's setting {_NOT_A_VARIABLE}.")
    key = os.environ.get(variable, "").strip()
    if not key:
        raise UserError(f"The environment variable {variable}, which should hold an API key, is not set.")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"The environment variable {variable} holds characters that an API key cannot have.")
    return key


class Endpoint:
    """An async context manager. A failing service raises Outage, and a wrong key, URL or model UserError."""

    def __init__(self, settings: EndpointSettings) -> None:
        self.settings = settings
        self._key = read_key(settings.api_key_env) if settings.api_key_env else None
        self._client = _open_client(settings, self._key)

    async def ask(self, prompt: str, *, system: str | None = None, **parameters: Any) -> str:
        """The text of the reply to one question."""
        opening = [{"role": "system", "content": system}] if system else []
        reply = await self.chat([*opening, {"role": "user", "content": prompt}], **parameters)
        text = reply["choices"][0]["message"].get("content")
        if not isinstance(text, str) or not text.strip():
            raise Outage(f"{self.settings.url} gave an empty reply.")
        return text

    async def chat(self, messages: Sequence[Mapping[str, Any]], **parameters: Any) -> dict[str, Any]:
        """A chat completion as plain JSON, which is sure to have `["choices"][0]["message"]`."""
        body = {"model": self.settings.model, "messages": list(messages), **parameters}
        match await self.request("/chat/completions", body):
            case {"choices": [{"message": dict()}, *_]} as reply:
                return reply
            case other:
                raise Outage(f"{self.settings.url} did not answer with a chat completion: {self._quote(other)}")

    async def request(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """POST `body` to a path under the base URL, or GET without one. A reply that is not JSON comes as text."""
        from openai import APIError, APIStatusError

        try:
            if body is None:
                return await self._client.get(path, cast_to=object)
            return await self._client.post(path, body=body, cast_to=object)
        except APIStatusError as error:
            raise self._explain(path, error) from None
        except (APIError, ValueError) as error:
            raise Outage(f"{self.settings.url} gave no usable answer: {self._quote(error)}") from None

    async def aclose(self) -> None:
        await self._client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _explain(self, path: str, error: "APIStatusError") -> Exception:
        settings, status = self.settings, error.status_code
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        answer = f"{settings.url}{path} answered {status}: {self._quote(said)}"
        if status in (401, 403):
            # The reply is left out: services quote parts of the key in it.
            remedy = f"Check {settings.api_key_env}." if self._key else "Name the key's variable in `api_key_env`."
            return UserError(f"{settings.url} refused access ({status}). {remedy}")
        if status in (404, 405):
            return NotFound(f"{answer}\nCheck the URL, which usually ends in /v1, and the model '{settings.model}'.")
        if status in (400, 413, 422):
            return PromptTooLong(answer) if _TOO_LONG.search(str(error.body)) else Refused(answer)
        return Outage(answer)

    def _quote(self, said: object) -> str:
        return (str(said).replace(self._key, "[key]") if self._key else str(said))[:500]


def _open_client(settings: EndpointSettings, key: str | None) -> "AsyncOpenAI":
    from openai import AsyncOpenAI, Omit, Timeout

    class Client(AsyncOpenAI):
        # The stock headers take an organisation, a project and OPENAI_CUSTOM_HEADERS from the environment.
        @property
        def default_headers(self) -> dict[str, str | Omit]:
            return {"Accept": "application/json", "Content-Type": "application/json"}

    timeout = Timeout(settings.timeout, connect=min(settings.timeout, 30))
    return Client(
        base_url=settings.url, api_key=key or "none", admin_api_key="", timeout=timeout, max_retries=settings.retries
    )
