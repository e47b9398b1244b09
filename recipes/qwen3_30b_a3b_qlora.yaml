# yaml-language-server: $schema=recipe.schema.json
# A mixture of experts, Qwen3-30B-A3B, in 4 bits on one 24 GB card. Needs the qlora extra.
model: Qwen/Qwen3-30B-A3B
output: runs/qwen3-30b-a3b-qlora
method: qlora
tokenizer:
  chat_template_kwargs: {enable_thinking: false}
data:
  path: trl-lib/Capybara
  max_length: 2048
  eval: 0.01
train:
  epochs: 1
  global_batch_size: 16
  learning_rate: 1e-4
