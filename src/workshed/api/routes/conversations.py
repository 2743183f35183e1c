"""`/v1/conversations`."""

from typing import Annotated

from msgspec import Meta, Struct, field

from workshed.api.requests import ApiRequest
from workshed.api.routing import ApiRoute
from workshed.wire.decoding import check_names, convert_value, decode_object, drop_nulls
from workshed.wire.items import InputItem, Item
from workshed.wire.request import Metadata, normalize_items
from workshed.wire.resources import ConversationObject, DeletedObject, Page, PageQuery

ItemBatch = Annotated[list[InputItem], Meta(max_length=20)]


class ConversationUpdate(Struct):
    metadata: Metadata = field(default_factory=dict)


class ConversationRequest(ConversationUpdate):
    items: ItemBatch = field(default_factory=list)


class ItemsRequest(Struct):
    items: ItemBatch


async def create_conversation(request: ApiRequest, body: ConversationRequest) -> ConversationObject:
    """Create a conversation, optionally with its first items."""
    return await request.services.conversations.create_conversation(request.project, body.metadata, body.items)


async def get_conversation(request: ApiRequest, conversation_id: str) -> ConversationObject:
    """Get a conversation."""
    return await request.services.conversations.get_conversation(request.project, conversation_id)


async def update_conversation(
    request: ApiRequest, conversation_id: str, body: ConversationUpdate
) -> ConversationObject:
    """Replace a conversation's metadata."""
    return await request.services.conversations.set_metadata(request.project, conversation_id, body.metadata)


async def delete_conversation(request: ApiRequest, conversation_id: str) -> DeletedObject:
    """Delete a conversation."""
    await request.services.conversations.delete_conversation(request.project, conversation_id)
    return DeletedObject(conversation_id, "conversation.deleted")


async def add_items(request: ApiRequest, conversation_id: str, body: ItemsRequest) -> Page[Item]:
    """Append items to a conversation."""
    return await request.services.conversations.add_items(request.project, conversation_id, body.items)


async def list_items(request: ApiRequest, conversation_id: str, query: PageQuery) -> Page[Item]:
    """List a conversation's items."""
    return await request.services.conversations.list_items(request.project, conversation_id, query)


async def get_item(request: ApiRequest, conversation_id: str, item_id: str) -> Item:
    """Get one item of a conversation."""
    return await request.services.conversations.get_item(request.project, conversation_id, item_id)


async def delete_item(request: ApiRequest, conversation_id: str, item_id: str) -> ConversationObject:
    """Delete one item of a conversation."""
    return await request.services.conversations.delete_item(request.project, conversation_id, item_id)


def _parse_with_items[T: Struct](body_type: type[T], body: bytes) -> T:
    """Parse a body that may be empty, and whose `items` may have short forms."""
    fields = drop_nulls(decode_object(body or b"{}"))
    if "items" in fields:
        fields["items"] = normalize_items(fields["items"])
    check_names(fields, body_type.__struct_encode_fields__)
    return convert_value(fields, body_type)


_LIST, _ONE = "/v1/conversations", "/v1/conversations/{conversation_id}"

ROUTES = [
    ApiRoute("POST", _LIST, create_conversation, ConversationObject, body=ConversationRequest, parse=_parse_with_items),
    ApiRoute("GET", _ONE, get_conversation, ConversationObject),
    ApiRoute("POST", _ONE, update_conversation, ConversationObject, body=ConversationUpdate),
    ApiRoute("DELETE", _ONE, delete_conversation, DeletedObject),
    ApiRoute("POST", _ONE + "/items", add_items, Page[Item], body=ItemsRequest, parse=_parse_with_items),
    ApiRoute("GET", _ONE + "/items", list_items, Page[Item], query=PageQuery),
    ApiRoute("GET", _ONE + "/items/{item_id}", get_item, Item),
    ApiRoute("DELETE", _ONE + "/items/{item_id}", delete_item, ConversationObject),
]
