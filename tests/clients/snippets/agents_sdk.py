from agents import Agent, Runner, ShellTool, set_tracing_disabled

set_tracing_disabled(True)  # Otherwise traces, with your prompts in them, go to OpenAI.
agent = Agent(name="analyst", model="my-model", tools=[ShellTool(environment={"type": "container_auto"})])
print(Runner.run_sync(agent, "How many CPUs does the container have?").final_output)
