"""`/v1/models`."""

from workshed.api.requests import ApiRequest
from workshed.api.routing import ApiRoute
from workshed.wire.errors import ApiError
from workshed.wire.resources import ModelObject, Page, build_page


async def list_models(request: ApiRequest) -> Page[ModelObject]:
    """List the models that the server offers."""
    models = await request.services.catalog.list_models()
    return build_page(models, len(models))


async def get_model(request: ApiRequest, model: str) -> ModelObject:
    """Get a model."""
    for model_object in await request.services.catalog.list_models():
        if model_object.id == model:
            return model_object
    raise ApiError(f"The model '{model}' does not exist.", param="model", code="model_not_found", status=404)


ROUTES = [
    ApiRoute("GET", "/v1/models", list_models, Page[ModelObject]),
    ApiRoute("GET", "/v1/models/{model:path}", get_model, ModelObject),
]
