// The state of one response, updated from its stream events.

import * as api from "./api.js";

const RETRY_DELAY_MS = 1000;
const MAX_INPUT_ITEMS = 100;

export function getContainerId({ tools }) {
  return tools.map((tool) => tool.environment?.container_id ?? tool.container).find((id) => typeof id === "string");
}

export class Run {
  /** Called with the index of the changed output item, or with no argument if the response itself changed. */
  onchange = () => {};
  isConnected = true;
  #sequenceNumber = -1;

  static async load(id, signal) {
    const [response, input] = await Promise.all([
      api.get(api.buildPath`responses/${id}`, signal),
      api.get(api.buildPath`responses/${id}/input_items?limit=${MAX_INPUT_ITEMS}`, signal),
    ]);
    return new Run(response, input);
  }

  constructor(response, input) {
    this.response = response;
    this.input = input.data.reverse();
    this.hasEarlierInput = input.has_more;
    // The stream replays all output from the start.
    this.output = this.isRunning && response.background ? [] : response.output;
  }

  get isRunning() {
    return ["queued", "in_progress"].includes(this.response.status);
  }

  cancel() {
    return api.post(api.buildPath`responses/${this.response.id}/cancel`);
  }

  /** Applies updates until the response ends. It reconnects after a lost connection or a server restart. */
  async follow(signal) {
    while (this.isRunning) {
      try {
        await (this.response.background ? this.#stream(signal) : this.#poll(signal));
      } catch (error) {
        if (signal.aborted || (error.status < 500 && error.status !== 429)) throw error;
        this.#setConnected(false);
      }
      if (this.isRunning) await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    }
  }

  /** Fetches the response. Another client's foreground response has no stream to attach to. */
  async #poll(signal) {
    this.response = await api.get(api.buildPath`responses/${this.response.id}`, signal);
    this.output = this.response.output;
    this.output.forEach((_, index) => this.onchange(index));
    this.isConnected = true;
    this.onchange();
  }

  async #stream(signal) {
    const url = api.buildPath`responses/${this.response.id}?stream=true&starting_after=${this.#sequenceNumber}`;
    for await (const event of api.streamEvents(url, { signal })) {
      this.#setConnected(true);
      this.#sequenceNumber = event.sequence_number;
      this.#apply(event);
      this.onchange(event.output_index);
    }
  }

  #setConnected(isConnected) {
    if (this.isConnected === isConnected) return;
    this.isConnected = isConnected;
    this.onchange();
  }

  #apply(event) {
    if (event.response) this.response = event.response;
    const item = this.output[event.output_index];
    switch (event.type.replace("response.", "")) {
      case "output_item.added":
        this.output[event.output_index] = { ...event.item, isStreaming: true };
        break;
      case "output_item.done":
        this.output[event.output_index] = event.item;
        break;
      case "content_part.added":
        item.content[event.content_index] = event.part;
        break;
      case "output_text.delta":
        item.content[event.content_index].text += event.delta;
        break;
      case "reasoning_summary_part.added":
        item.summary[event.summary_index] = event.part;
        break;
      case "reasoning_summary_text.delta":
        item.summary[event.summary_index].text += event.delta;
        break;
      case "shell_call_output_content.delta": {
        const entry = (item.output[event.command_index] ??= { stdout: "", stderr: "" });
        entry.stdout += event.delta.stdout ?? "";
        entry.stderr += event.delta.stderr ?? "";
        break;
      }
      case "shell_call_output_content.done":
        item.output[event.command_index] = event.output[0];
        break;
      case "code_interpreter_call_code.delta":
        item.code = (item.code ?? "") + event.delta;
        break;
      case "mcp_call_arguments.delta":
        item.arguments += event.delta;
        break;
    }
  }
}
