from tests.store.support import extract_fixture
from tests.support.server import Server


def test_filters_find_responses_of_the_first_format(backend, tmp_path):
    extract_fixture("0001", tmp_path)
    server = Server(tmp_path, backend.url, env={"WORKSHED_DATABASE": ""})

    def list_responses(query=""):
        return server.request("GET", f"/v1/responses?{query}").json["data"]

    try:
        responses = list_responses()
        model = responses[0]["model"]
        expected = [entry for entry in responses if (entry["status"], entry["model"]) == ("completed", model)]
        assert expected and list_responses(f"status=completed&model={model}") == expected
        assert list_responses("model=other") == []
    finally:
        server.stop()
