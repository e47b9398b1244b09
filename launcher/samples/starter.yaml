# yaml-language-server: $schema=recipe.schema.json
# As it stands, this teaches a small model to answer like a sailor, from 48 model-written rows.
# Point `model` and `data.path` at your own, and take out `max_steps` and `learning_rate`.
model: HuggingFaceTB/SmolLM2-135M-Instruct  # a folder or a Hub id
output: runs/first
method: lora                                # lora, qlora or full
data:
  path: sample.jsonl                        # JSON, JSONL, CSV, Parquet, xlsx or a Hub id
train:
  max_steps: 30
  global_batch_size: 8                      # examples per optimizer step, on any hardware
  learning_rate: 1e-3
