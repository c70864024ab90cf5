"""The HTTP server that programs call in place of OpenAI's. It listens on loopback only.

Each episode opens an `Inbox`, whose key is its API key. A request is put into the inbox of its key,
and is answered once the model's thread has filled in its ticket.
"""

import asyncio
import json
import socket
import threading
from collections.abc import Awaitable, Callable
from pathlib import PurePath
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from rllib_lite.language.programs.api.chat import ChatRequest
from rllib_lite.language.programs.api.exchange import Completion, Refusal
from rllib_lite.language.programs.api.inbox import Inbox, Ticket
from rllib_lite.language.programs.api.reading import cleaned
from rllib_lite.language.programs.api.responses import ResponsesRequest

MOST_BODY_BYTES = 8 * 2**20
"""Room for a conversation of over a million tokens."""
_KEEP_ALIVE_SECONDS = 24 * 3600
"""A connection that closed just as a client used it would fail a program that does not retry."""
_WRONG_KEY = (
    "Incorrect API key. Each episode has a key of its own, which a function gets as llm.api_key "
    "and a command as OPENAI_API_KEY. Make the client with it when the episode begins, and not "
    "when the module is imported."
)
_Handler = Callable[[Request, Inbox], Awaitable[Response]]


class Endpoint:
    """Serves from a thread of its own, from now until `close`. `model` is `language.model`."""

    def __init__(self, model: str) -> None:
        self.model = PurePath(model).name
        """The name that programs get. Frameworks take what precedes a slash for a provider."""
        self.wrong_keys = 0
        """How many requests have come without a live key."""
        self._inboxes: dict[str, Inbox] = {}

        listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        # Connections inherit this. Without it, an answer's body waits 40 ms behind its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"

        routes = [
            Route("/v1/chat/completions", self._keyed(self._chat), methods=["POST"]),
            Route("/v1/responses", self._keyed(self._responses), methods=["POST"]),
            Route("/v1/models", self._keyed(self._models)),
            Route("/v1/models/{name:path}", self._keyed(self._one_model)),
            Route("/{path:path}", self._keyed(_unknown), methods=["GET", "POST", "DELETE"]),
        ]
        config = uvicorn.Config(
            Starlette(routes=routes),
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="endpoint", daemon=True
        )
        self._thread.start()

    def open_inbox(self) -> Inbox:
        """The inbox of a new episode, whose key is live until `close_inbox`."""
        inbox = Inbox()
        self._inboxes[inbox.key] = inbox
        return inbox

    def close_inbox(self, inbox: Inbox) -> None:
        """Refuse the key of `inbox` from now on."""
        self._inboxes.pop(inbox.key, None)

    def close(self) -> None:
        """Stop serving. End the programs first, so that no request is left waiting."""
        self._server.should_exit = True
        self._thread.join(timeout=5)

    def _keyed(self, handler: _Handler) -> Callable[[Request], Awaitable[Response]]:
        """`handler`, behind a check of the key, and with each `Refusal` as its response."""

        async def handle(request: Request) -> Response:
            key = request.headers.get("authorization", "").partition(" ")[2]
            inbox = self._inboxes.get(key)
            if inbox is None:
                self.wrong_keys += 1
                return _refused(Refusal(_WRONG_KEY, code="invalid_api_key", status=401))
            try:
                return await handler(request, inbox)
            except Refusal as refusal:
                inbox.note(refusal)
                return _refused(refusal)
            except ClientDisconnect:
                return Response(status_code=499)

        return handle

    async def _chat(self, request: Request, inbox: Inbox) -> Response:
        return await self._answer(ChatRequest, request, inbox)

    async def _responses(self, request: Request, inbox: Inbox) -> Response:
        return await self._answer(ResponsesRequest, request, inbox)

    async def _answer(
        self, api: type[ChatRequest | ResponsesRequest], request: Request, inbox: Inbox
    ) -> Response:
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        try:
            asked = api(await _json_body(request), self.model)
            ticket = inbox.submit(asked.call, is_retry)
        except RecursionError:
            raise Refusal("The request's JSON is nested too deeply.") from None
        completion = await _completion_of(ticket, request)
        if asked.is_streamed:  # The engine gives an answer only whole, so all events are ready.
            return Response("".join(asked.events(completion)), media_type="text/event-stream")
        return Response(json.dumps(asked.response(completion)), media_type="application/json")

    async def _models(self, request: Request, inbox: Inbox) -> Response:
        return JSONResponse({"object": "list", "data": [self._model_card()]})

    async def _one_model(self, request: Request, inbox: Inbox) -> Response:
        return JSONResponse(self._model_card())

    def _model_card(self) -> dict[str, object]:
        return {"id": self.model, "object": "model", "created": 0, "owned_by": "rllib-lite"}


async def _unknown(request: Request, inbox: Inbox) -> Response:
    raise Refusal(
        f"rllib-lite's endpoint has no {request.method} {request.url.path:.80}. It serves POST "
        "/v1/chat/completions, POST /v1/responses and GET /v1/models.",
        code="unknown_url",
        status=404,
    )


def _refused(refusal: Refusal) -> Response:
    return JSONResponse(refusal.as_json(), refusal.status)


async def _json_body(request: Request) -> object:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BODY_BYTES:
            message = f"The request is larger than {MOST_BODY_BYTES // 2**20} MiB. Shorten it."
            raise Refusal(message, code="request_too_large", status=413)
    try:
        parsed = json.loads(body)
    except ValueError:
        raise Refusal("The request's body is not JSON.") from None
    return cleaned(parsed)


async def _completion_of(ticket: Ticket, request: Request) -> Completion:
    """Wait for the ticket's answer. If the client hangs up first, leave it for a retry."""
    # Shielded, so that the end of this request cannot cancel what a retry is going to wait for.
    answered = asyncio.shield(asyncio.wrap_future(ticket.outcome))
    hung_up = asyncio.ensure_future(request.receive())
    either: list[asyncio.Future[Any]] = [answered, hung_up]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if hung_up.done():
        ticket.is_abandoned = True
        raise ClientDisconnect
    hung_up.cancel()
    outcome = answered.result()
    if isinstance(outcome, Refusal):
        raise outcome
    return outcome
