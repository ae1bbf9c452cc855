"""An HTTP request that is turned away."""

from __future__ import annotations

from starlette.responses import JSONResponse

RETRY_SECONDS = 5

_CODES = {429: "RESOURCE_ERROR", 503: "SYSTEM_ERROR"}


class Refusal(Exception):
    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status

    def response(self) -> JSONResponse:
        headers = {"Retry-After": str(RETRY_SECONDS)} if self.status in _CODES else {}
        if self.status == 401:  # Not Basic, for which a browser would ask its user and then remember the answer.
            headers["WWW-Authenticate"] = "Bearer"
        body = {"detail": str(self), "error_code": _CODES.get(self.status, "VALIDATION_ERROR")}
        return JSONResponse(body, self.status, headers)
