config_paths:
  - nemo_gym/sandbox/providers/e2b/configs/e2b.yaml
  - responses_api_models/openai_model/configs/openai_model.yaml

largest_file:
  resources_servers:
    largest_file:
      entrypoint: app.py
      domain: agent
      sandbox_provider: sandbox
      template: base

agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: largest_file}
      model_server: {type: responses_api_models, name: policy_model}

environment:
  environment_servers:
    legacy_agent:
      entrypoint: app.py
      agent_server: {type: responses_api_agents, name: agent}
