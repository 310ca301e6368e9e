# From the top of the repository. Run it again after a crash, and it resumes.
#   axolotl train examples/axolotl.yaml
plugins: [hf_safe_save.integrations.axolotl.SafeSavePlugin]
# Without this key, the run is protected with the default options.
safe_save:
  on_checkpoint_failure: continue
auto_resume_from_checkpoints: true

base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, v_proj]
# These kernels need a GPU.
lora_mlp_kernel: false
lora_qkv_kernel: false
lora_o_kernel: false

datasets:
  - path: examples/chats/train.jsonl
    type: chat_template
dataset_num_proc: 1
dataset_prepared_path: outputs/axolotl-data
sequence_len: 128

output_dir: outputs/axolotl
micro_batch_size: 2
gradient_accumulation_steps: 1
optimizer: adamw_torch
learning_rate: 1.0e-4
bf16: false
max_steps: 6
save_steps: 2
