"""The routes."""

import secrets
import time
from collections.abc import Awaitable, Callable, Sequence

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from wenxin_appzoo.serving.errors import ApiError
from wenxin_appzoo.serving.exchange import Handler, RequestContext, error_response, json_response
from wenxin_appzoo.serving.options import Limits
from wenxin_appzoo.serving.services import Service


def create_app(
    service: Service, limits: Limits, api_key: str | None, origins: Sequence[str] = ()
) -> FastAPI:
    """Pages from `origins` may call it from a browser."""
    app = FastAPI(openapi_url=None)  # Its pages would load scripts from the internet.
    info = {"id": service.name, "object": "model", "created": int(time.time())}
    info |= {"owned_by": "wenxin_appzoo", "modalities": ["text"], **service.facts}
    infos = {name: info | {"id": name, "parent": service.name} for name in service.names}
    infos[service.name] = info
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )

    async def require_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(key.encode("latin-1"), api_key.encode())
        ):
            message = "The API key is missing or wrong. Send 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key")

    def endpoint(handler: Handler, most_kb: int) -> Callable[[], Awaitable[Response]]:
        async def respond() -> Response:
            return RequestContext(handler, service.engine, service.metrics, most_kb << 10)

        return respond

    guarded = APIRouter(dependencies=[Depends(require_key)])
    for path, handler in service.handlers.items():
        for_images = limits.max_images_kb if path == service.image_route else 0
        guarded.post(path)(endpoint(handler, limits.max_body_kb + for_images))

    @guarded.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(infos.values())})

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(infos[service.require_name(name)])

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        asked, routes = f"{request.method} {request.url.path}", " and ".join(service.handlers)
        message = f"{asked:.200} is not served. This model answers POST {routes}."
        return error_response(ApiError(error.status_code, message))

    app.include_router(guarded)
    return app
