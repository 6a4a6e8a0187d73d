"""Real pretrained models where they have been fetched, and tiny ones in folders."""

import pytest
import timm
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer, models, pre_tokenizers

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k"
LIKED, DISLIKED = ["great", "lovely", "superb"], ["awful", "broken", "dreadful"]
THINGS = ["phone", "film", "soup", "waiter", "battery", "plot", "zanzibar"]


def fetched(name):
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"needs `hf download {name}`")
    return name


def tiny_bert(folder, width=16, depth=4, seed=0):
    words = ["[UNK]", "the", "was", *LIKED, *DISLIKED, *THINGS]
    words = words[:1] + words[1:][:: 1 if width == 16 else -1]  # each has tokens of its own
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": depth}
    torch.manual_seed(seed)
    config = transformers.BertConfig(vocab_size=len(words), num_attention_heads=2, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    return str(folder)


def tiny_timm(folder, name="test_resnet"):
    torch.manual_seed(0)
    net = timm.create_model(name, num_classes=0)
    timm.models._hub.save_for_hf(net, folder, safe_serialization=True)
    return str(folder)


def reviews(count, rng):
    """Return texts and their labels."""
    liked = [bool(row % 2) for row in range(count)]
    texts = [
        f"the {rng.choice(THINGS)} was {rng.choice(LIKED if own else DISLIKED)}" for own in liked
    ]
    return texts, ["good" if own else "bad" for own in liked]
