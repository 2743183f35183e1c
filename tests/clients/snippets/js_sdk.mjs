import OpenAI from "openai";

const client = new OpenAI();
const stream = client.responses.stream({
  model: "my-model",
  input: "How many CPUs does the container have?",
  tools: [{ type: "shell", environment: { type: "container_auto" } }],
});
stream.on("response.output_text.delta", (event) => process.stdout.write(event.delta));
await stream.done();
