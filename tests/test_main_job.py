"""The main use case, end to end: a file is uploaded, a command processes it, and the answer cites the result."""

from tests.support.scripted_model import build_shell_reply
from tests.support.strict import build_shell_tool, get_citations, get_command_outputs

SALES_CSV = b"region,revenue\nnorth,10\nsouth,5\nnorth,2\n"
SUM_COMMAND = (
    """python3 -c "import pandas; pandas.read_csv('sales.csv').groupby('region').sum().to_csv('totals.csv')" """
)


def test_uploaded_file_is_processed_and_result_is_cited(client, model, create_response):
    upload = client.files.create(file=("sales.csv", SALES_CSV), purpose="user_data")
    model.queue_replies(build_shell_reply(SUM_COMMAND), "See [the totals](sandbox:/mnt/data/totals.csv).")

    response = create_response("Write revenue by region to totals.csv", tools=[build_shell_tool(file_ids=[upload.id])])

    assert [item.type for item in response.output] == ["shell_call", "shell_call_output", "message"]
    assert get_command_outputs(response)[0].outcome.exit_code == 0
    [citation] = get_citations(response)
    assert response.output_text[citation.start_index : citation.end_index] == "sandbox:/mnt/data/totals.csv"
    content = client.containers.files.content.retrieve(citation.file_id, container_id=citation.container_id)
    assert content.read() == b"region,revenue\nnorth,12\nsouth,5\n"
    assert "/mnt/data/sales.csv" in model.prompt_text
    assert "region,revenue\nnorth,10" in model.prompt_text
    assert "pandas" in model.requests[0]["tools"][0]["function"]["description"]
    assert response.usage.total_tokens == 30
    assert client.responses.retrieve(response.id) == response


def test_shell_output_is_streamed_and_container_is_reused(client, model, create_response):
    model.queue_replies(build_shell_reply("echo hi; echo made > a.txt", "echo oops >&2; exit 3"), "Done.")
    events = create_response.stream_events(tools=[build_shell_tool()])
    deltas = [event["delta"] for event in events if event["type"] == "response.shell_call_output_content.delta"]
    assert deltas == [{"stdout": "hi\n"}, {"stderr": "oops\n"}]

    model.queue_replies(build_shell_reply("cat a.txt"), "Done.")
    follow_up = {"input": "Again.", "tools": [build_shell_tool()], "previous_response_id": events[-1]["response"]["id"]}
    with client.responses.stream(model=model.name, **follow_up) as stream:
        assert get_command_outputs(stream.get_final_response())[0].stdout == "made\n"
