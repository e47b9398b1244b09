import torch
from transformers import AutoTokenizer

from tests.export.helpers import BEGIN, lively_model, load


def greedy(model, folder, chat, count):
    """A plain loop, on the prompt that stock transformers makes."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    for _ in range(count):
        ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[-count:], tokenizer


def wordy_model(folder):
    """A model that writes whole ASCII tokens only, so that its answers survive being read again."""
    model = load(lively_model(folder))
    model.lm_head.weight.data[:256] = 0
    model.lm_head.weight.data[BEGIN:] *= 0.01
    model.save_pretrained(folder)
    return folder
