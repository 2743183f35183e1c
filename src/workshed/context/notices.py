"""The notices that preceded a hosted call. They are stored in its record, since a client cannot replay them.

With `store: false` they are sealed under a key derived from the call's text, which only the client has.
"""

from collections.abc import Sequence

from msgspec import json

from workshed.context.references import IDS_PER_QUERY
from workshed.store.sealing import InvalidSealError, Sealer
from workshed.store.stores import Stores
from workshed.tools.registry import get_container_use, get_tool_type, is_hosted_call
from workshed.wire import items

PURPOSE = "notices"

_decode = json.Decoder(list[items.Notice]).decode


def encode_notices(
    notices: Sequence[items.Notice], call: items.Item, project: str, sealer: Sealer, is_stored: bool
) -> bytes:
    """Encode `notices` for the record of `call`, sealed unless the response `is_stored`."""
    encoded = json.encode(notices)
    return encoded if is_stored else _derive_sealer(sealer, call).seal(encoded, project, PURPOSE).encode()


async def restore_replayed_calls(stores: Stores, project: str, input_items: list[items.Item]) -> list[items.Item]:
    """Give each replayed hosted call its container id, and insert the notices that preceded its step."""
    call_ids = [items.get_call_id(item) for item in input_items if _can_have_record(item)]
    if not call_ids:
        return input_items
    records = {record.call_id: record for record in await stores.calls.list_by_ids(project, call_ids[-IDS_PER_QUERY:])}
    restored_items: list[items.Item] = []
    step_index = 0
    for item in input_items:
        record = records.get(items.get_call_id(item)) if _can_have_record(item) else None
        if record and record.container_id:
            get_tool_type(item).restore_container_id(item, record.container_id)
        if record and record.notices:
            restored_items[step_index:step_index] = _decode_notices(record.notices, item, project, stores.sealer)
        restored_items.append(item)
        if not _is_model_output(item):
            step_index = len(restored_items)
    return restored_items


def _can_have_record(item: items.Item) -> bool:
    """Return True if `item` can be a hosted call. A client may have replayed it without its container."""
    return get_container_use(item) is not None or is_hosted_call(item)


def _is_model_output(item: items.Item) -> bool:
    is_reply = isinstance(item, items.Message) and item.role == "assistant"
    return is_reply or isinstance(item, items.Reasoning | items.Call)


def _decode_notices(encoded: bytes, call: items.Item, project: str, sealer: Sealer) -> list[items.Notice]:
    """Return no notices if they are sealed and `call` was altered. The container is then described again."""
    if encoded.startswith(b"["):
        return _decode(encoded)
    try:
        return _decode(_derive_sealer(sealer, call).unseal(encoded.decode(), project, PURPOSE))
    except InvalidSealError:
        return []


def _derive_sealer(sealer: Sealer, call: items.Item) -> Sealer:
    key_material = items.get_call_id(call), get_tool_type(call).get_call_input(call)
    return Sealer(sealer.compute_digest(json.encode((PURPOSE, *key_material))))
