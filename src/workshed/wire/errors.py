"""Errors in OpenAI's shape."""

from typing import Literal

from msgspec import Struct

ErrorType = Literal["invalid_request_error", "rate_limit_error", "server_error"]


class ErrorObject(Struct):
    """The details of an error. `param` names the request field that caused it."""

    message: str
    type: ErrorType
    param: str | None
    code: str | None


class ErrorReply(Struct):
    """The body of every reply with a status of 400 or more."""

    error: ErrorObject


class ApiError(Exception):
    """An error that is reported to the client. `param` names the request field that caused it."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        status: int = 400,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        self.status = status
        self.headers = headers or {}

    @property
    def type(self) -> ErrorType:
        if self.status == 429:
            return "rate_limit_error"
        return "server_error" if self.status >= 500 else "invalid_request_error"

    def to_wire(self) -> ErrorObject:
        return ErrorObject(self.message, self.type, self.param, self.code)


def build_not_found_error(resource_name: str, id: str, param: str | None = None) -> ApiError:
    return ApiError(f"{resource_name} with id '{id}' not found.", param=param, status=404)


def build_missing_parameter_error(param: str) -> ApiError:
    return ApiError(f"Missing required parameter: '{param}'.", param=param, code="missing_required_parameter")


def build_unsupported_error(feature: str, param: str) -> ApiError:
    return ApiError(f"Workshed does not support {feature}.", param=param, code="unsupported_parameter")


def build_internal_error() -> ApiError:
    return ApiError("The server failed while handling the request. Its log has the details.", status=500)
