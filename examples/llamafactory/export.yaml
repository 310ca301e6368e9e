# After ppo.yaml:
#   llamafactory-cli export examples/llamafactory/export.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
adapter_name_or_path: outputs/llamafactory/ppo/checkpoint-4
template: smollm
export_dir: outputs/llamafactory/merged
