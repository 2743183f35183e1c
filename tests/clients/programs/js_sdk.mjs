// Usage: node js_sdk.mjs SCENARIO MODEL. Prints the scenario's result as JSON.
import OpenAI, { toFile } from "openai";
import { ResponsesWS } from "openai/resources/responses/ws";

const [scenario, model] = process.argv.slice(2);
const client = new OpenAI({ maxRetries: 0 });
const buildShellTool = (setup) => ({ type: "shell", environment: { type: "container_auto", ...setup } });

async function accumulateStream(request) {
  const stream = client.responses.stream(request);
  const events = [];
  let snapshot = "";
  stream.on("event", (event) => events.push(event.type));
  stream.on("response.output_text.delta", (event) => (snapshot = event.snapshot));
  return { response: await stream.finalResponse(), events, snapshot };
}

const scenarios = {
  async hosted() {
    const tools = [buildShellTool(), { type: "code_interpreter", container: { type: "auto" } }];
    return accumulateStream({ model, input: "Go.", tools });
  },

  async clientTools() {
    const tools = [
      { type: "namespace", name: "crm", description: "", tools: [{ type: "function", name: "find" }] },
      { type: "custom", name: "note" },
      { type: "apply_patch" },
      { type: "tool_search", execution: "client" },
      { type: "shell", environment: { type: "local" } },
    ];
    return accumulateStream({ model, input: "Go.", tools });
  },

  async mcp() {
    const require_approval = { never: { read_only: true } };
    const tools = [{ type: "mcp", server_label: "shop", server_url: "http://shop.test/mcp", require_approval }];
    return accumulateStream({ model, input: "Go.", tools });
  },

  async filesAndSkills() {
    const manifest = "---\nname: shout\ndescription: Makes text loud.\n---\nUse tr.\n";
    const skill = await client.skills.create({ files: [await toFile(Buffer.from(manifest), "shout/SKILL.md")] });
    const file = await client.files.create({ file: await toFile(Buffer.from("quiet"), "in.txt"), purpose: "user_data" });
    const tools = [buildShellTool({ file_ids: [file.id], skills: [{ type: "skill_reference", skill_id: skill.id }] })];
    const response = await client.responses.create({ model, input: "Go.", tools });
    const { file_id, container_id } = response.output.at(-1).content[0].annotations[0];
    return (await client.containers.files.content.retrieve(file_id, { container_id })).text();
  },

  async background() {
    const request = { model, input: "Go.", tools: [buildShellTool()], background: true, stream: true };
    let response_id;
    for await (const event of await client.responses.create(request)) {
      response_id = event.response.id;
      break;
    }
    return accumulateStream({ response_id, starting_after: 1 });
  },

  async socket() {
    const socket = new ResponsesWS(client);
    const runTurn = (request) =>
      new Promise((resolve, reject) => {
        socket.once("response.completed", (event) => resolve(event.response)).once("error", reject);
        socket.send({ type: "response.create", model, store: false, ...request });
      });
    const first = await runTurn({ input: "The word is plum." });
    const second = await runTurn({ input: "Which word?", previous_response_id: first.id });
    socket.close();
    return second;
  },

  async failure() {
    return accumulateStream({ model, input: "Go." }).catch((error) => ({ error: error.message }));
  },
};

console.log(JSON.stringify(await scenarios[scenario]()));
