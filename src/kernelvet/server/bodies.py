"""KernelGYM's requests. Only the fields that mean something here are declared, and the rest are ignored."""

from __future__ import annotations

import asyncio
import keyword
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator
from starlette.requests import ClientDisconnect, Request

from kernelvet.server.order import Order
from kernelvet.server.refusal import Refusal

MOST_BYTES = 32 * 2**20
MOST_CHARACTERS = 100_000
MOST_TASKS = 100
LONGEST_TIMEOUT = 3600
UPLOAD_SECONDS = 60

_COMPILED = ("torch_compile", "torch-compile", "compile")

B = TypeVar("B", bound=BaseModel)


class Evaluation(BaseModel):
    task_id: str = Field(min_length=1, max_length=100)
    reference_code: str = Field(min_length=1, max_length=MOST_CHARACTERS)
    kernel_code: str = Field(max_length=MOST_CHARACTERS)
    entry_point: str = Field(default="Model", max_length=200)
    timeout: float = Field(default=300, gt=0, le=LONGEST_TIMEOUT, allow_inf_nan=False)
    force_refresh: bool = False
    workflow: str = "kernelbench"
    reference_backend: str = ""
    measure_performance: bool = True
    run_performance: bool | None = None
    enable_triton_detection: bool = True
    run_triton_detection: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @field_validator("task_id")
    @classmethod
    def _printable(cls, value: str) -> str:
        if not value.isprintable():
            raise ValueError("it must be printable")
        return value

    @field_validator("entry_point")
    @classmethod
    def _a_class(cls, value: str) -> str:
        if not value.isidentifier() or keyword.iskeyword(value):
            raise ValueError("it must be the name of the reference's class, such as Model")
        return value

    @field_validator("workflow")
    @classmethod
    def _served(cls, value: str) -> str:
        if value.strip().lower() not in ("", "kernelbench"):
            raise ValueError("only kernelbench is served")
        return value

    def order(self) -> Order:
        timed = self.measure_performance if self.run_performance is None else self.run_performance
        detected = self.enable_triton_detection if self.run_triton_detection is None else self.run_triton_detection
        return Order(
            id=self.task_id,
            reference=self.reference_code,
            candidate=self.kernel_code,
            entry=self.entry_point,
            time="compiled" if timed and self.reference_backend.lower() in _COMPILED else timed,
            allow_torch=not detected,
            timeout=self.timeout,
        )


class Batch(BaseModel):
    batch_id: str = Field(max_length=1000)
    tasks: list[Evaluation] = Field(min_length=1, max_length=MOST_TASKS)


async def read(request: Request, kind: type[B]) -> B:
    """Not left to FastAPI, which would read a body of any size, and hold it for as long as the client waits."""
    too_large = Refusal(413, f"the body is larger than the limit of {MOST_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MOST_BYTES:
                    raise too_large
        return kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"the whole body did not arrive within {UPLOAD_SECONDS} s") from None
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc'])) or 'the body'}: {fault['msg']}" for fault in error.errors()[:5])
        raise Refusal(400, "; ".join(faults).replace("Value error, ", "")) from None
