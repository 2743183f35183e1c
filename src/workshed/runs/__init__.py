"""The lifecycle of a run, which is one execution of the agent loop for one response.

`RunManager.start_run` takes a request through these modules, in order:

1. `turns` queues it behind the earlier turns of its conversation, and `limits` reserves the project's capacity.
2. `factory` validates the request and builds the run (`create_run`), then applies its changes (`commit_run`).
3. `task` executes the loop in an asyncio task, and ends every response in `finish_response`.

A foreground stream's events pass through `event_queue`. `background` has the task whose events are stored and which
can be suspended. `recovery` reloads a response that a crash interrupted, so that `manager` can resume or finish it.

One `AsyncExitStack` holds all of a run's resources: its capacity, its container lease and its tool sessions.
"""
