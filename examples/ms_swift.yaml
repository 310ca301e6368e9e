# From the top of the repository. Run it again after a crash, and it resumes.
#   hf-safe-save run --auto-resume -- swift sft examples/ms_swift.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
use_hf: true
model_type: llama
template: chatml
tuner_type: lora
lora_rank: 8
torch_dtype: float32

dataset: examples/chats/train.jsonl

output_dir: outputs/ms-swift
# Otherwise each start gets a new folder, which has nothing to resume from.
add_version: false
per_device_train_batch_size: 2
gradient_accumulation_steps: 1
learning_rate: 1.0e-4
bf16: false
fp16: false
max_steps: 6
save_steps: 2
report_to: none
