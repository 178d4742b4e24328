"""Small HuggingFace models with random weights that do not hide mistakes."""

import string

_LETTERS = string.ascii_lowercase + string.digits
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_LETTERS, *("##" + c for c in _LETTERS), *string.punctuation]
SIZES = {
    "vocab_size": 200,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 128,
    "max_position_embeddings": 130,
}


def make(model_type="bert", head="", **sizes):
    import torch
    import transformers

    from benchmarks.models import sharpen

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**SIZES, "initializer_range": 0.07, **sizes})
    return sharpen(getattr(transformers, f"AutoModel{head}").from_config(config, attn_implementation="eager"))


def save(folder, model_type="bert", head="", **sizes):
    """With a tokenizer that spells words out letter by letter."""
    import transformers

    make(model_type, head, **sizes).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    return folder
