# One model, reached through LiteLLM's bridge to chat completions.
model_list:
  - model_name: mock
    litellm_params: {model: openai/mock, api_base: os.environ/CHAT_URL, api_key: unused, use_chat_completions_api: true}
