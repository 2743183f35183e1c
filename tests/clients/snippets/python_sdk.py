from openai import OpenAI

client = OpenAI()
response = client.responses.create(
    model="my-model",
    input="How many CPUs does the container have?",
    tools=[{"type": "shell", "environment": {"type": "container_auto"}}],
)
print(response.output_text)
