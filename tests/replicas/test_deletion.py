"""Retention's queries on both databases, and deletion through a replica that does not own the container."""

import time
from types import SimpleNamespace
from unittest.mock import AsyncMock

import psycopg

from tests.services.support import (
    build_long_message,
    build_spooling_command,
    create_compacting_turn,
    create_secret,
    read_compactions,
    read_response_files,
)
from tests.support.services import get_postgres
from tests.support.strict import ResponseFactory, get_container_id
from workshed.context.response_files import ResponseFileCleaner
from workshed.store import erasure
from workshed.store.marks import DAY_SECONDS
from workshed.store.replicas import ReplicaRegistry
from workshed.store.response_files import ResponseFile
from workshed.store.responses import ResponseStore
from workshed.store.retention import RetentionStore
from workshed.store.sealing import Sealer
from workshed.store.stores import Stores
from workshed.wire.ids import build_item_id
from workshed.wire.items import Compaction, Message
from workshed.wire.request import CreateRequest
from workshed.wire.response import Response

PERIOD_SECONDS = 30 * DAY_SECONDS
SELECT_STORED_CONTENT = "SELECT content FROM blob_pieces UNION SELECT coalesce(content, '') FROM snapshot_objects"


def get_timestamp(day):
    return int(time.time()) + day * DAY_SECONDS


async def save_chain(database, length, parent_id=None, day=0):
    store, ids = ResponseStore(database, ReplicaRegistry(database)), [parent_id]
    for _ in range(length):
        response = Response.from_request(CreateRequest(), "model")
        response.status, response.created_at = "completed", get_timestamp(day)
        await database.write(*store.build_save("p", response, ids[-1], 0, store.encode_segment([], [], [])))
        ids.append(response.id)
    return ids[1:]


async def run_sweep(database, day, active_ids=()):
    """Apply retention on `day`, and return the numbers of deleted and of marked responses."""
    store, now = RetentionStore(database), get_timestamp(day)
    due_ids = await store.list_due_responses(PERIOD_SECONDS, now, active_ids)
    deleted_count = await store.delete_due_responses(due_ids, PERIOD_SECONDS, now)
    return deleted_count, (await store.mark_responses(PERIOD_SECONDS, now, active_ids)).marked


async def test_clock_jumps_and_old_marks_delete_nothing(database):
    await save_chain(database, 2)
    results_by_day = [
        (22, (0, 0)),
        (31, (0, 2)),
        # The clock is corrected.
        (1, (0, 0)),
        (24, (0, 2)),
        (30, (0, 2)),
        # As when a month-old backup is restored with its marks.
        (60, (0, 2)),
        (66, (0, 2)),
        (67, (2, 0)),
    ]
    assert [(day, await run_sweep(database, day)) for day, _ in results_by_day] == results_by_day


async def test_chain_is_retained_up_to_its_last_live_branch(database):
    chain = await save_chain(database, 8)
    assert await run_sweep(database, 24) == (0, 8)
    await save_chain(database, 1, chain[2], day=25)
    await database.transact(lambda connection: erasure.delete_response(connection, chain[1]))
    assert await run_sweep(database, 31, active_ids=[chain[5]]) == (2, 0)
    assert await run_sweep(database, 32) == (0, 3)
    assert await run_sweep(database, 39) == (3, 0)
    assert await run_sweep(database, 50) == (0, 3)
    assert await run_sweep(database, 57) == (3, 0)


async def test_chain_that_is_continued_or_used_during_a_sweep_is_retained(database):
    store = RetentionStore(database)
    continued, used = await save_chain(database, 3), await save_chain(database, 2)
    await run_sweep(database, 24)
    due_ids = await store.list_due_responses(PERIOD_SECONDS, get_timestamp(31), ())
    await save_chain(database, 1, continued[1], day=31)
    await store.record_use([used[1]])
    assert (len(due_ids), await store.delete_due_responses(due_ids, PERIOD_SECONDS, get_timestamp(31))) == (5, 1)


async def test_input_compaction_with_an_id_of_format_1_is_not_erased(database):
    stores = Stores(database, ReplicaRegistry(database), Sealer("secret"))
    conversation = await stores.conversations.create("p", {}, [Message("user", [], id="msg_first")])
    response = Response.from_request(CreateRequest(), "model")
    from_client, from_server = (Compaction("sealed", id=build_item_id("cmp", response.id, index)) for index in range(2))
    segment = stores.responses.encode_segment([from_client], [from_server], [])
    await database.write(
        *stores.responses.build_save("p", response, None, 0, segment),
        *stores.conversations.build_append(conversation.id, [from_client, from_server], 1),
    )
    await database.transact(
        lambda connection: erasure.delete_conversation_item(connection, conversation.id, "msg_first")
    )
    history, _ = await stores.conversations.read_history(conversation.id, 99)
    assert [item.encrypted_content for item in history] == ["sealed", "erased"]


def test_deletion_reaches_branch_cache_and_snapshots_of_other_replica(start_server, model):
    env = {"WORKSHED_DATABASE": get_postgres().create_database(), "WORKSHED_SECRET_KEY": "x" * 32}
    create_on_first, create_on_second = (
        ResponseFactory(start_server(env=env), model),
        ResponseFactory(start_server(env=env), model),
    )
    secrets = create_secret(), create_secret()
    root = create_on_first.run_commands(build_spooling_command(secrets[0]), input=build_long_message(secrets[1]))
    create_on_first.run_commands("true", previous_response_id=root.id)
    branch = create_on_first.run_commands("true", previous_response_id=root.id)
    create_on_first.server.stop()
    compacted = create_compacting_turn(create_on_second, previous_response_id=branch.id)
    assert read_response_files(create_on_second, get_container_id(branch)) == set(secrets)
    create_on_first.server.start()

    create_on_first.server.client.responses.delete(root.id)

    with psycopg.connect(env["WORKSHED_DATABASE"]) as connection:
        snapshots = b"".join(content for [content] in connection.execute(SELECT_STORED_CONTENT))
    assert not any(secret.encode() in snapshots for secret in secrets)
    assert read_response_files(create_on_second, previous_response_id=compacted.id) == set()
    assert secrets[1] not in model.prompt_text
    check_branch_of_a_conversation(create_on_first, create_on_second)
    check_compaction_lists_remote_jobs(create_on_first, create_on_second)


def check_branch_of_a_conversation(create_on_first, create_on_second):
    """The second replica has cached a chain that starts from the compaction of a conversation."""
    secret, client = create_secret(), create_on_first.server.client
    conversation = client.conversations.create(items=[{"role": "user", "content": secret}]).id
    compacted = create_on_second([{"type": "compaction_trigger"}], conversation=conversation)
    branch = create_on_second(previous_response_id=compacted.id)
    assert secret in create_on_second.model.prompt_text
    item = client.conversations.items.list(conversation, order="asc").data[0]
    client.conversations.items.delete(item.id, conversation_id=conversation)
    create_on_second(previous_response_id=branch.id)
    assert secret not in create_on_second.model.prompt_text


def check_compaction_lists_remote_jobs(create_on_first, create_on_second):
    first = create_on_first.run_commands(
        "job start 'sleep 600' | head -c 0 &", "until job list | grep -q running; do :; done"
    )
    compacted = create_on_second.server.client.responses.compact(
        model=create_on_second.model.name, previous_response_id=first.id
    )
    assert "job 1, running" in read_compactions(create_on_second.server, compacted.output)


async def test_sweep_edits_each_container_once(database):
    edited_ids = []

    async def find_directory(project, container_id):
        edited_ids.append(container_id)

    stores = Stores(database, ReplicaRegistry(database), Sealer("secret"))
    files = [ResponseFile("p", f"cntr_{index % 2}", f"resp_{index}", f"call_{index}", "deleted") for index in range(20)]
    await database.write(stores.response_files.build_insert(files))
    for _ in range(2):
        await ResponseFileCleaner(stores, AsyncMock(), SimpleNamespace(find_directory=find_directory), ()).sweep()
    assert sorted(edited_ids) == ["cntr_0", "cntr_1"]
