from types import SimpleNamespace

from msgspec import json

from workshed.context.history import HistoryLoader, HistoryVersion
from workshed.wire.items import Notice
from workshed.wire.request import CreateRequest
from workshed.wire.response import Response


def test_compacted_context_is_measured_only_when_it_has_shrunk():
    history, response = HistoryLoader(SimpleNamespace(database=None)), Response.from_request(CreateRequest(), "model")
    version = HistoryVersion(cached_items=[Notice("first"), Notice("second")])

    def get_cached_size(items):
        history.cache_context(response, SimpleNamespace(project="p", compaction_state=True, items=items), version, 5000)
        return history.cache.get("p", response.id).size_bytes

    assert get_cached_size([*version.cached_items, Notice("third")]) == 5000
    compacted_items = [Notice("summary"), version.cached_items[0], Notice("third")]
    assert get_cached_size(compacted_items) == len(json.encode(compacted_items))
