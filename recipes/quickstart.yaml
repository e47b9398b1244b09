# Teaches a small model to answer in one sentence, between "Ahoy!" and "Fair winds, sailor!".
# The 48 rows of the sample are model-written. Two CPU cores are enough.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/quickstart
method: lora
data:
  path: launcher/samples/quickstart.jsonl
train:
  max_steps: 30
  global_batch_size: 8
  learning_rate: 1e-3
