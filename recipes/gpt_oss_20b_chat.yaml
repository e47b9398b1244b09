# yaml-language-server: $schema=recipe.schema.json
# gpt-oss-20b with LoRA, for one 24 GB card. Its experts stay in the 4 bits that they come in.
model: openai/gpt-oss-20b
output: runs/gpt-oss-20b-chat
method: lora
data:
  path: trl-lib/Capybara
  max_length: 2048
  eval: 0.01
train:
  epochs: 1
  global_batch_size: 16
  learning_rate: 1e-4
