"""Validates real requests and replies against the OpenAPI document."""

import copy
import json

from jsonschema import Draft202012Validator


class StrictValidator:
    """Stricter than the document, which leaves objects open: a field that it does not declare is an error."""

    def __init__(self, document):
        self.document = copy.deepcopy(document)
        self.schemas = self.document["components"]["schemas"]
        # The component name of each event that has been validated.
        self.event_names = set()
        for schema in self.schemas.values():
            if "properties" in schema:
                schema["additionalProperties"] = False
        self._validator = Draft202012Validator(self.document)

    def validate_value(self, schema, value):
        self._validator.evolve(schema=schema).validate(value)

    def validate_request(self, method, pattern, body):
        content = self.document["paths"][pattern][method.lower()]["requestBody"]["content"]
        self.validate_value(content["application/json"]["schema"], body)

    def validate_reply(self, method, pattern, reply):
        responses = self.document["paths"][pattern][method.lower()]["responses"]
        response = responses["200"] if reply.status == 200 else self.document["components"]["responses"]["Error"]
        media_type = reply.getheader("content-type").partition(";")[0]
        schema = response["content"][media_type]["schema"]
        if media_type == "application/json":
            self.validate_value(schema, reply.json)
        elif media_type == "text/event-stream":
            for line in reply.body.split(b"\n"):
                if line.startswith(b"data: {"):
                    self.validate_event(get_component_name(schema["$ref"]), json.loads(line.removeprefix(b"data: ")))

    def validate_event(self, union_name, event):
        reference = self.schemas[union_name]["discriminator"]["mapping"][event["type"]]
        self.validate_value({"$ref": reference}, event)
        self.event_names.add(get_component_name(reference))


def get_component_name(reference):
    return reference.rpartition("/")[2]
