# After rm.yaml, on LLaMA-Factory 0.9.4 with TRL 0.9.6 and DISABLE_VERSION_CHECK=1:
#   hf-safe-save llamafactory train examples/llamafactory/ppo.yaml
stage: ppo
do_train: true
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
finetuning_type: lora
lora_rank: 8
lora_target: q_proj,v_proj

dataset_dir: examples/llamafactory/data
dataset: sums
template: smollm
cutoff_len: 128

output_dir: outputs/llamafactory/ppo
per_device_train_batch_size: 2
gradient_accumulation_steps: 1
learning_rate: 1.0e-4
disable_gradient_checkpointing: true
max_steps: 4
save_steps: 2
report_to: none

reward_model: outputs/llamafactory/rm
ppo_epochs: 1
max_new_tokens: 8
# This stage cannot resume.
overwrite_output_dir: true
