import { openai } from "@ai-sdk/openai";
import { generateText } from "ai";

const { text } = await generateText({
  model: openai.responses("my-model"),
  prompt: "How many CPUs does the container have?",
  tools: { shell: openai.tools.shell({ environment: { type: "containerAuto" } }) },
});
console.log(text);
