# The least that ogx needs to serve stored responses from a chat-completions backend.
version: 2
distro_name: benchmark
server: {host: 127.0.0.1, port: "${env.PORT}"}
apis: [responses, inference, files, skills, tool_runtime, vector_io]
storage:
  backends:
    keys: {type: kv_sqlite, db_path: "${env.STATE}/keys.db"}
    rows: {type: sql_sqlite, db_path: "${env.STATE}/rows.db"}
  stores:
    metadata: {backend: keys, namespace: registry}
    inference: {backend: rows, table_name: inference}
    conversations: {backend: rows, table_name: conversations}
    prompts: {backend: rows, table_name: prompts}
    connectors: {backend: rows, table_name: connectors}
providers:
  responses:
    - provider_id: builtin
      provider_type: inline::builtin
      config:
        persistence: {responses: {backend: rows, table_name: responses}}
        # Or it would download a tokenizer.
        compaction_config: {model_tokenizer_mappings: {}}
  inference:
    - {provider_id: vllm, provider_type: "remote::vllm", config: {base_url: "${env.CHAT_URL}", api_token: unused}}
  files:
    - provider_id: files
      provider_type: inline::localfs
      config: {storage_dir: "${env.STATE}/files", metadata_store: {backend: rows, table_name: files}}
  skills:
    - {provider_id: builtin, provider_type: "inline::builtin", config: {persistence: {backend: keys, namespace: skills}}}
  tool_runtime:
    - {provider_id: mcp, provider_type: "remote::model-context-protocol"}
  vector_io: []
