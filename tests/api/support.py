import base64
import json

PNG = base64.b64decode("iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==")
PNG_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
LOCAL_SHELL = {"type": "shell", "environment": {"type": "local"}}


def build_function_tool(name="weather"):
    return {"type": "function", "name": name, "parameters": {"type": "object", "properties": {"city": {}}}}


def build_user_message(*content):
    parts = [{"type": "input_text", "text": part} if isinstance(part, str) else part for part in content]
    return {"role": "user", "content": parts}


def build_function_call(call_id, arguments="{}"):
    return {"type": "function_call", "call_id": call_id, "name": "weather", "arguments": arguments}


def build_function_output(call_id, output="Sunny."):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def build_form(fields, uploads):
    """Return a multipart body and its headers. Each upload is a field name, a filename and the content."""
    parts = [(f'name="{name}"', ascii(value).strip("'").encode()) for name, value in fields.items()]
    parts += [(f'name="{name}"; filename="{filename}"', content) for name, filename, content in uploads]
    frames = (
        b"--cut\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % (head.encode(), data) for head, data in parts
    )
    return b"".join(frames) + b"--cut--\r\n", {"content-type": "multipart/form-data; boundary=cut"}


def list_item_types(response):
    return [item.type for item in response.output]


def dump_output(response):
    return [item.to_dict() for item in response.output]


def list_messages(model):
    return [(message["role"], message["content"]) for message in model.messages]


def assert_prefix_is_stable(model):
    """Assert that each model request is the previous one with messages appended."""
    bodies = [json.dumps(request) for request in model.requests]
    assert len(bodies) > 1
    for index, body in enumerate(bodies[1:]):
        assert body.startswith(bodies[index].removesuffix("]}") + ", ")
