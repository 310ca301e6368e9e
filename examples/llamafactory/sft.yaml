# From the top of the repository:
#   hf-safe-save llamafactory train examples/llamafactory/sft.yaml
stage: sft
do_train: true
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
finetuning_type: lora
lora_rank: 8
lora_target: q_proj,v_proj

dataset_dir: examples/llamafactory/data
dataset: sums
template: smollm
cutoff_len: 128

output_dir: outputs/llamafactory/sft
per_device_train_batch_size: 2
gradient_accumulation_steps: 1
learning_rate: 1.0e-4
disable_gradient_checkpointing: true
max_steps: 4
save_steps: 2
report_to: none

# The one key that llamafactory-cli does not know. Without it, the run is protected with the default options.
safe_adapter_save:
  on_checkpoint_failure: continue
