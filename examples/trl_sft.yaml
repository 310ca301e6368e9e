# From the top of the repository. Run it again after a crash, and it resumes.
#   hf-safe-save run --auto-resume -- trl sft --config examples/trl_sft.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 8
lora_target_modules: [q_proj, v_proj]

dataset_name: examples/chats

output_dir: outputs/trl
per_device_train_batch_size: 2
learning_rate: 1.0e-4
bf16: false
max_steps: 6
save_steps: 2
report_to: none
