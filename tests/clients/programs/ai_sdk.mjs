// Usage: node ai_sdk.mjs SCENARIO MODEL. Prints the scenario's result as JSON.
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [scenario, name] = process.argv.slice(2);
const model = openai.responses(name);

async function collectStream(options) {
  const result = streamText({ model, maxRetries: 0, ...options });
  const parts = [];
  for await (const part of result.fullStream) {
    if (part.type === "error") throw part.error;
    parts.push(part);
  }
  return { parts, text: await result.text, messages: await result.responseMessages };
}

async function runTwoTurns(tools, store) {
  const options = { tools, providerOptions: { openai: { store } } };
  const firstMessage = { role: "user", content: "Go." };
  const first = await collectStream({ messages: [firstMessage], ...options });
  const messages = [firstMessage, ...first.messages, { role: "user", content: "Again." }];
  const second = await generateText({ model, maxRetries: 0, messages, ...options });
  return { parts: first.parts, results: second.toolResults.map((result) => result.output), text: second.text };
}

const buildShellTools = () => ({ shell: openai.tools.shell({ environment: { type: "containerAuto" } }) });
const buildPythonTools = () => ({ python: openai.tools.codeInterpreter() });

const scenarios = {
  shell: () => runTwoTurns(buildShellTools(), true),
  unstoredShell: () => runTwoTurns(buildShellTools(), false),
  python: () => runTwoTurns(buildPythonTools(), true),
  unstoredPython: () => runTwoTurns(buildPythonTools(), false),

  async mcp() {
    const shop = openai.tools.mcp({ serverLabel: "shop", serverUrl: "http://shop.test/mcp", requireApproval: "always" });
    const messages = [];
    async function runTurn(message) {
      messages.push(message);
      const result = await collectStream({ messages, tools: { shop } });
      messages.push(...result.messages);
      return result;
    }
    const { parts } = await runTurn({ role: "user", content: "Buy tea." });
    const { approvalId } = parts.find((part) => part.type === "tool-approval-request");
    const approval = { type: "tool-approval-response", approvalId, approved: true, providerExecuted: true };
    const second = await runTurn({ role: "tool", content: [approval] });
    return [second.text, (await runTurn({ role: "user", content: "Thanks." })).text];
  },

  clientTools() {
    const tools = {
      weather: tool({ inputSchema: z.object({ city: z.string() }), execute: ({ city }) => `Rain in ${city}` }),
      apply_patch: openai.tools.applyPatch({ execute: ({ operation }) => ({ status: "completed", output: operation.path }) }),
      note: openai.tools.customTool({ execute: (text) => `Noted ${text}` }),
    };
    return collectStream({ prompt: "Go.", tools, stopWhen: stepCountIs(3) });
  },

  async object() {
    const output = Output.object({ schema: z.object({ count: z.number() }) });
    return (await generateText({ model, prompt: "Count.", output })).output;
  },
};

console.log(JSON.stringify(await scenarios[scenario]()));
