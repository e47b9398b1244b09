"""After training: a merged model, a GGUF file, Megatron's tokenizer files, and a chat."""
