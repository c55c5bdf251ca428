"""What keeps patients' images private: the token, and the headers on every response."""

import secrets

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

HEADERS = [
    (
        "Content-Security-Policy",
        # The page can reach only this server, and no script can turn text into markup.
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'",
    ),
    ("Cache-Control", "no-store"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("Referrer-Policy", "no-referrer"),
    ("X-Content-Type-Options", "nosniff"),
]


class RequireToken:
    """Refuses a request without the token, before its body is read.

    The token travels in a header and never in a cookie, which a browser would also send to the
    machine's other ports, and with the requests that other sites make.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self.expected = app, f"Bearer {token}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("Authorization", "").encode("latin-1")
        if secrets.compare_digest(given, self.expected):
            return await self.app(scope, receive, send)
        error = "The token is missing or wrong. Open the whole link that `cbm-tune serve` printed."
        await JSONResponse({"error": error}, 401, {"WWW-Authenticate": "Bearer"})(
            scope, receive, send
        )
