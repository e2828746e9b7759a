"""Serve the page, to its own user alone."""

import contextlib
import json
import re
import secrets
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from torchsal.batch.hint_files import Correction
from torchsal.errors import FileError, TorchsalError, UsageError, printable, reason, require
from torchsal.inference.hints import Hints
from torchsal.labelling.thumbnails import COLOURS, thumbnail
from torchsal.review.catalogue import ConflictError
from torchsal.review.editor import Editor

_PAGE = Path(__file__).with_name("page")
_MOST_BODY = 16 * 2**20
# Any port passes, since a tunnel may end at another.
_OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def serve(editor: Editor, port: int, announce: Callable[[str], None]) -> None:
    """Listen on loopback until interrupted. With port 0, any free one is taken."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise FileError(f"cannot listen on port {port}: {reason(error).partition(' (')[0]}") from None
    # Otherwise a reply's body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    token = secrets.token_urlsafe(18)
    config = uvicorn.Config(make_app(editor, token), log_level="error", lifespan="off", ws="none", server_header=False)
    with listener, contextlib.closing(editor), contextlib.suppress(KeyboardInterrupt):
        announce(f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/")
        uvicorn.Server(config).run([listener])


def make_app(editor: Editor, token: str) -> ASGIApp:
    """Give the page and its calls, all below the token. A photo is only ever named by its number."""
    catalogue = editor.catalogue

    def numbers(given: Any) -> list[int]:
        is_valid = isinstance(given, list) and all(type(n) is int and 0 <= n < len(catalogue.entries) for n in given)
        require(is_valid, "there is no such photo")
        return given

    def call(path: str, method: str, answer: Callable[..., Any]) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                arguments: list[Any] = numbers(list(request.path_params.values()))
                if method != "GET":
                    arguments.append(await _fields(request))
                return await run_in_threadpool(lambda: _response(answer(*arguments)))
            except TorchsalError as error:
                status = 409 if isinstance(error, ConflictError) else 400 if isinstance(error, UsageError) else 500
                return _response({"error": printable(error)}, status)

        return Route(path, endpoint, methods=[method])

    def correct(number: int, fields: dict[str, Any]) -> dict[str, str]:
        if (correction := Correction.of(fields)).hints is not None:
            editor.check(number)
        return {"revision": catalogue.correct(number, correction, str(fields.get("revision")))}

    def sketch(number: int, fields: dict[str, Any]) -> dict[str, str]:
        if (hints := Hints.of(fields.get("clicks"), fields.get("box"))) is None:
            raise UsageError("give clicks or a box")
        return {"outline": editor.sketch(number, hints)}

    routes = [
        call("/photos", "GET", lambda: {"columns": catalogue.listing(), "colours": COLOURS}),
        call("/accept", "POST", lambda fields: catalogue.accept(numbers(fields.get("ids")), bool(fields.get("undo")))),
        call("/prepare", "POST", lambda fields: editor.prepare(numbers(fields.get("ids")))),
        call("/photos/{n:int}", "GET", editor.state),
        call("/photos/{n:int}/thumbnail", "GET", lambda n: thumbnail(catalogue.labels.find(catalogue.record(n)))),
        call("/photos/{n:int}/image", "GET", lambda n: editor.photo(n).jpeg),
        call("/photos/{n:int}/sketch", "POST", sketch),
        call("/photos/{n:int}/correction", "POST", correct),
        call("/photos/{n:int}/outputs", "POST", lambda n, _: editor.write(n)),
        Mount("/", StaticFiles(directory=_PAGE, html=True)),
    ]
    return _guarded(Starlette(routes=[Mount(f"/{token}", routes=routes)]), token)


def _guarded(app: ASGIApp, token: str) -> Callable[[Scope, Receive, Send], Awaitable[None]]:
    """Refuse other users, who lack the token, and other sites, which show in Host or Origin."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        headers, given = Headers(scope=scope), scope["path"].removeprefix("/").partition("/")[0]
        host = headers.get("host", "")
        is_own = _OWN_HOST.fullmatch(host) and headers.get("origin", f"http://{host}") == f"http://{host}"
        is_allowed = is_own and secrets.compare_digest(given.encode(errors="replace"), token.encode())
        answer = app if is_allowed else PlainTextResponse("Open the address that torchsal review printed.", 403)
        await answer(scope, receive, with_headers)

    return guarded


async def _fields(request: Request) -> dict[str, Any]:
    size = request.headers.get("content-length", "")
    require(size.isdecimal() and int(size) <= _MOST_BODY, "the request is too large, or does not give its size")
    try:
        fields = await request.json()
    except ValueError, RecursionError:
        fields = None
    require(isinstance(fields, dict), "expected a JSON object")
    return fields


def _response(content: Any, status: int = 200) -> Response:
    if isinstance(content, bytes):
        # A picture's address changes with it.
        return Response(content, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=86400"})
    return Response(json.dumps(content), status, {"Cache-Control": "no-store"}, "application/json")
