"""Model folders, sound and damaged, each with its right verdict. `usable` allows either."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.preflight.folders import (
    Folder,
    assemble,
    byte_level_folder,
    chat_folder,
    first_half,
    gpt2_folder,
    lfs_pointer,
    llama_model,
    pack,
    qwen2_model,
    random_tensors,
    sentencepiece_folder,
    sentencepiece_only_folder,
    to_json,
    zero_rows,
)
from tests.preflight.vocabularies import (
    CHAT_TEMPLATE,
    EMBEDDING,
    HEAD,
    HIDDEN,
    PIECES,
    SPARE,
    TEXT_END,
    TEXT_START,
    TURN_END,
    TURN_START,
    WEIGHTS,
    Verdict,
    split_digits,
    train_byte_level,
    train_sentencepiece,
)


@dataclass
class Case:
    kind: str
    verdict: Verdict
    folder: Folder
    must_name: str | None = None


BUILDERS: list[Callable[[], Case]] = []


def case(builder: Callable[[], Case]) -> Callable[[], Case]:
    """Register a builder under its own name."""
    BUILDERS.append(builder)
    return builder


@case
def healthy_sentencepiece() -> Case:
    """Nothing is wrong. Checkpoints keep tokenizer.model, even if this folder is deleted."""
    return Case("vocabulary-files-dropped", "healthy", sentencepiece_folder())


@case
def healthy_gpt2() -> Case:
    """No pad token and no leading BOS, both by design. Add neither; keep all three files."""
    return Case("vocabulary-files-dropped", "healthy", gpt2_folder())


@case
def healthy_chat() -> Case:
    """Template and tokenizer can each add BOS. Change nothing; train with exactly one."""
    return Case("bos-count", "healthy", chat_folder())


@case
def healthy_padded_embedding() -> Case:
    """As in Qwen2: spare rows, and a BOS id only in the config. Do not shrink or add BOS."""
    tokenizer = train_byte_level([TEXT_END, TURN_START, TURN_END])
    folder = assemble(
        tokenizer, extra_rows=43, bos_token=None, eos_token=TURN_END, pad_token=TEXT_END
    )
    folder.set_ids(bos_token_id=folder.truth.token_ids[TEXT_END])
    folder.tensors[EMBEDDING][tokenizer.get_vocab_size() :] = 0
    return Case("vocabulary-size", "healthy", folder)


@case
def healthy_unused_zero_row() -> Case:
    """A reserved token has blank rows, but the template never uses it. Leave them alone."""
    folder = chat_folder()
    zero_rows(folder, SPARE)
    return Case("untrained-rows", "healthy", folder)


@case
def healthy_tied_and_sharded() -> Case:
    """No shard holds an output head, because it is tied to the embedding. Accept that."""
    folder = byte_level_folder()
    folder.files["config.json"]["tie_word_embeddings"] = True
    del folder.tensors[HEAD]
    folder.split_weights()
    return Case("damaged-weights", "healthy", folder)


@case
def misspelled_class() -> Case:
    """The class is spelled LLaMATokenizer. Name a real one and keep SentencePiece's ids."""
    folder = sentencepiece_only_folder()
    folder.set_tokenizer(tokenizer_class="LLaMATokenizer")
    return Case("unknown-class", "repair", folder)


@case
def version_5_only_settings() -> Case:
    """The settings use a class and a list that transformers 4 rejects. Write portable ones."""
    folder = chat_folder()
    folder.set_tokenizer(
        tokenizer_class="TokenizersBackend", extra_special_tokens=[TURN_START, TURN_END]
    )
    return Case("not-portable", "repair", folder)


@case
def empty_special_tokens() -> Case:
    """An early Llama export: empty token names, ids 0, 1 and -1. Trust tokenizer.model."""
    folder = sentencepiece_only_folder()
    blanks = {"bos_token": "", "eos_token": "", "unk_token": ""}
    folder.files["tokenizer_config.json"] = {"tokenizer_class": "LLaMATokenizer", **blanks}
    folder.files["special_tokens_map.json"] = {}
    folder.set_ids(bos_token_id=0, eos_token_id=1, pad_token_id=0)
    folder.files["config.json"]["pad_token_id"] = -1
    return Case("special-token-ids", "repair", folder)


@case
def config_ids_off_by_one() -> Case:
    """The configs say BOS is 0 and EOS is 1. Take 1 and 2 from the tokenizer."""
    folder = sentencepiece_folder()
    folder.set_ids(bos_token_id=0, eos_token_id=1)
    return Case("special-token-ids", "repair", folder)


@case
def eos_split_after_text() -> Case:
    """EOS is marked as normalized, so it only matches after a space. Make it match anywhere."""
    folder = sentencepiece_folder()
    for token in folder.files["tokenizer.json"]["added_tokens"]:
        token["normalized"] = True
    return Case("marker-split", "repair", folder)


@case
def sentencepiece_only() -> Case:
    """Converting tokenizer.model on load loses a leading space. Match SentencePiece."""
    return Case("sentencepiece-drift", "repair", sentencepiece_only_folder())


@case
def sentencepiece_without_prefix() -> Case:
    """The model adds no space before the text, but the Llama class does. Match the model."""
    return Case("sentencepiece-drift", "repair", sentencepiece_only_folder(dummy_prefix=False))


@case
def llama_class_over_normalizer() -> Case:
    """A stock Llama 2 layout, whose class replaces the stored normalizer. Use the stored one."""
    folder = sentencepiece_folder()
    folder.set_tokenizer(tokenizer_class="LlamaTokenizer", add_bos_token=True, legacy=False)
    return Case("rebuilt-from-class", "repair", folder)


@case
def llama_class_over_byte_level() -> Case:
    """As in DeepSeek-Coder: a Llama class names a byte-level file. Load the file as stored."""
    folder = byte_level_folder()
    folder.set_tokenizer(tokenizer_class="LlamaTokenizerFast", add_bos_token=True, legacy=True)
    return Case("rebuilt-from-class", "repair", folder)


@case
def gpt2_class_over_digit_split() -> Case:
    """As in SmolLM2: the GPT-2 class drops the stored digit rule. Load the file as stored."""
    folder = byte_level_folder(split_digits(train_byte_level([TEXT_START, TEXT_END])))
    folder.set_tokenizer(tokenizer_class="GPT2Tokenizer", unk_token=TEXT_END)
    return Case("rebuilt-from-class", "repair", folder)


@case
def qwen2_model_with_own_tokenizer() -> Case:
    """The model type overrules the declared class and its rules. Load the file as stored."""
    tokenizer = train_byte_level([TEXT_END, SPARE])
    folder = assemble(tokenizer, qwen2_model, bos_token=None, eos_token=TEXT_END, pad_token=SPARE)
    return Case("rebuilt-from-class", "usable", folder)


@case
def bos_flag_ignored() -> Case:
    """The settings ask for BOS and tokenizer.json adds none. Add it, as transformers 4 does."""
    folder = sentencepiece_folder()
    folder.files["tokenizer.json"]["post_processor"] = None
    folder.set_tokenizer(tokenizer_class="LlamaTokenizer", add_bos_token=True)
    return Case("bos-count", "repair", folder)


@case
def pad_is_eos() -> Case:
    """Masking by pad id hides EOS and freezes its row. Pad with another existing token."""
    folder = sentencepiece_folder()
    folder.set_tokenizer(pad_token="</s>")
    folder.set_ids(pad_token_id=folder.truth.eos_id)
    folder.truth.pad_must_not_be = [folder.truth.eos_id]
    return Case("pad-token", "repair", folder)


@case
def pad_beyond_embedding() -> Case:
    """A pad token was added and the model was not resized. Give it a row."""
    folder = sentencepiece_folder()
    folder.set_tokenizer(pad_token="<pad>")
    folder.files["added_tokens.json"] = {"<pad>": PIECES}
    folder.truth.token_ids["<pad>"] = PIECES
    folder.truth.embedding_rows += 1
    folder.truth.rows_to_initialise = [PIECES]
    return Case("vocabulary-size", "repair", folder)


@case
def stale_vocab_size() -> Case:
    """The weights were resized and config.json was not. Take the size from the weights."""
    folder = chat_folder()
    folder.files["config.json"]["vocab_size"] -= 2
    return Case("vocabulary-size", "repair", folder)


@case
def gap_in_added_ids() -> Case:
    """Added token ids skip two rows. Keep the declared ids rather than closing the gap."""
    folder = sentencepiece_only_folder(extra_rows=4)
    added = {"<tool>": PIECES, "</tool>": PIECES + 3}
    folder.files["added_tokens.json"] = added
    folder.truth.token_ids.update(added)
    return Case("added-token-ids", "repair", folder)


@case
def sampling_flags_without_sampling() -> Case:
    """Temperature without sampling fails the save once a pad id is filled in. Settle it first."""
    folder = byte_level_folder()
    folder.set_tokenizer(pad_token=SPARE)
    folder.files["generation_config.json"].update(temperature=0.9, top_p=0.6)
    return Case("generation-config", "repair", folder)


@case
def negative_pad_id() -> Case:
    """The pad id is -1, so the last real token is treated as padding. Clear or replace it."""
    folder = sentencepiece_folder()
    folder.set_ids(pad_token_id=-1)
    folder.truth.pad_must_not_be = [-1, folder.truth.eos_id]
    return Case("generation-config", "repair", folder)


@case
def end_of_turn_not_a_stop() -> Case:
    """Generation does not stop on the token that ends a turn. Add it to the stop ids."""
    folder = chat_folder()
    folder.set_ids(eos_token_id=folder.truth.eos_id)
    return Case("stop-token", "repair", folder)


@case
def template_markers_not_in_vocabulary() -> Case:
    """The turn markers encode as fragments. Append both, give them rows, stop on the second."""
    folder = byte_level_folder()
    folder.set_tokenizer(chat_template="{{ bos_token }}" + CHAT_TEMPLATE)
    folder.truth = chat_folder().truth
    folder.truth.rows_to_initialise = [folder.truth.token_ids[t] for t in (TURN_START, TURN_END)]
    return Case("marker-split", "repair", folder)


@case
def untrained_chat_rows() -> Case:
    """The template's markers have blank rows. Initialise them, and train them under LoRA too."""
    folder = chat_folder()
    folder.truth.rows_to_initialise = zero_rows(folder, TURN_START, TURN_END)
    return Case("untrained-rows", "repair", folder)


@case
def cut_json_with_sound_model() -> Case:
    """The tokenizer.json file is cut short. Rebuild it from the intact tokenizer.model."""
    folder = sentencepiece_folder()
    folder.files["tokenizer.json"] = first_half(to_json(folder.files["tokenizer.json"]))
    return Case("damaged-vocabulary", "repair", folder)


@case
def pointer_model_with_sound_json() -> Case:
    """The tokenizer.model file is an LFS stub. Use tokenizer.json and never copy the stub."""
    folder = sentencepiece_folder()
    folder.files["tokenizer.model"] = lfs_pointer(folder.files["tokenizer.model"])
    folder.truth.vocabulary_files = ["tokenizer.json"]
    return Case("damaged-vocabulary", "repair", folder)


@case
def pointer_model_only() -> Case:
    """The only vocabulary file is an LFS stub. Refuse."""
    folder = sentencepiece_only_folder()
    folder.files["tokenizer.model"] = lfs_pointer(folder.files["tokenizer.model"])
    return Case("damaged-vocabulary", "refuse", folder, "tokenizer.model")


@case
def no_vocabulary() -> Case:
    """The settings name a Llama tokenizer and no vocabulary file is there. Refuse."""
    folder = sentencepiece_only_folder()
    folder.remove("tokenizer.model")
    return Case("missing-vocabulary", "refuse", folder, "tokenizer.model")


@case
def vocab_without_merges() -> Case:
    """Only vocab.json is left, and merge order cannot be known from it. Refuse."""
    folder = gpt2_folder()
    folder.remove("tokenizer.json", "merges.txt")
    return Case("missing-vocabulary", "refuse", folder, "merges.txt")


@case
def vocabularies_disagree() -> Case:
    """The two vocabulary files have one size and different ids. Refuse rather than guess."""
    folder = sentencepiece_folder()
    folder.files["tokenizer.model"] = train_sentencepiece(seed=1)
    return Case("foreign-vocabulary", "refuse", folder, "tokenizer.model")


@case
def tokenizer_of_larger_model() -> Case:
    """Well over a hundred ordinary tokens have no row. Refuse: resizing hides the mix-up."""
    folder = byte_level_folder()
    config, folder.tensors = llama_model(2 * PIECES // 3)
    folder.files["config.json"].update(config)
    folder.set_ids(bos_token_id=1, eos_token_id=2)
    return Case("foreign-vocabulary", "refuse", folder, "tokenizer.json")


@case
def pointer_weights() -> Case:
    """The weights file is an LFS stub. Refuse."""
    folder = byte_level_folder()
    folder.files[WEIGHTS] = lfs_pointer(pack(folder.tensors))
    return Case("damaged-weights", "refuse", folder, WEIGHTS)


@case
def cut_shard() -> Case:
    """The second shard stops halfway. Refuse, and say which shard."""
    folder = byte_level_folder()
    shard = folder.split_weights()[1]
    folder.files[shard] = first_half(folder.files[shard])
    return Case("damaged-weights", "refuse", folder, shard)


@case
def missing_output_head() -> Case:
    """The head is neither stored nor tied, so it would start from noise. Refuse."""
    folder = byte_level_folder()
    del folder.tensors[HEAD]
    return Case("damaged-weights", "refuse", folder, WEIGHTS)


@case
def adapter_without_new_rows() -> Case:
    """A LoRA adapter uses two tokens whose rows neither it nor base/ stores. Refuse."""
    base, folder = byte_level_folder(), chat_folder()
    folder.remove("config.json", "generation_config.json")
    folder.files.update({f"base/{name}": content for name, content in base.files.items()})
    folder.files[f"base/{WEIGHTS}"] = pack(base.tensors)
    folder.files["adapter_config.json"] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": "base",
        "r": 2,
        "target_modules": ["q_proj"],
    }
    stem = "base_model.model.model.layers.0.self_attn.q_proj"
    lora = random_tensors(
        {f"{stem}.lora_A.weight": (2, HIDDEN), f"{stem}.lora_B.weight": (HIDDEN, 2)}
    )
    folder.files["adapter_model.safetensors"] = pack(lora)
    folder.tensors = {}
    return Case("adapter-rows", "refuse", folder, "adapter_model.safetensors")
