"""The embedded model, which serves requests when no backend is configured.

- `backend` starts and restarts the `engine` process, which runs llama.cpp. `launch` defines their messages.
- `weights` finds or downloads a GGUF file, and `convert` creates one from SmolLM3's safetensors.
- `chatml.jinja` is the chat template for models whose own template cannot render tool calls.
"""
