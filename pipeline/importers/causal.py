"""What a language model needs to embed or score texts: its chat template, and two rows of its language head."""

from typing import Any

import torch
from sentence_transformers.sentence_transformer.modules import Pooling

from pipeline.artifact.record import PROMPT_SLOT, TEXT_SLOTS, Template
from pipeline.plugins.errors import BertfuseError, first_line

_NOT_FOR_THE_TEMPLATE = ("restore_suffix", "padding", "truncation", "max_length", "return_tensors")


def template_of(transformer: Any, route_name: str, takes_pairs: bool) -> Template | None:
    """The library's own rendering, around stand-ins for the texts."""
    if "message" not in transformer.modality_config:
        return None
    formatter, settings = transformer.input_formatter, (transformer.processing_kwargs or {}).get("chat_template", {})
    options = {key: value for key, value in settings.items() if key not in _NOT_FOR_THE_TEMPLATE}
    options = ({"task": route_name} if route_name else {}) | options
    slots = TEXT_SLOTS[: 1 + takes_pairs]

    def rendered(prompt: str, *texts: str) -> str:
        modality, inputs, _ = formatter.parse_inputs([texts if takes_pairs else texts[0]])
        messages = formatter.batch_to_message(modality, inputs)[1]["message"]
        (chat,) = formatter.prepend_prompt_to_messages(messages, prompt) if prompt else messages
        try:
            return transformer.tokenizer.apply_chat_template(chat, tokenize=False, **options)
        except Exception as error:  # a template raises whatever it likes
            raise BertfuseError(f"its chat template fails: {first_line(error)}") from error

    plain, prompted = rendered("", *slots), rendered(PROMPT_SLOT, *slots)
    if not all(slot in plain for slot in slots):
        raise BertfuseError(
            "its chat template does not place messages with the roles query and document"
            if takes_pairs
            else "its chat template leaves out the text"
        )
    spaced = rendered(*(f"\t{slot}\t" for slot in PROMPT_SLOT + slots))
    stripped = "".join(slot for slot in PROMPT_SLOT + slots if f"\t{slot}\t" not in spaced)
    return Template(plain, prompted, stripped, keeps_end=settings.get("restore_suffix", True))


def keep_scored_rows(transformer: Any, score: Any) -> None:
    """Leaves the language head one output: the logit of the word for yes, less that of the word for no."""
    model, true_id, false_id = transformer.model, score.true_token_id, score.false_token_id
    if false_id is not None and getattr(model.config, "final_logit_softcapping", None):
        raise BertfuseError("its language head caps its logits (final_logit_softcapping)")
    head = model.get_output_embeddings()
    narrow = torch.nn.Linear(head.in_features, 1, bias=head.bias is not None)
    for name, rows in head.named_parameters():
        getattr(narrow, name).data = (rows[true_id] - (0 if false_id is None else rows[false_id]))[None].clone()
    model.set_output_embeddings(narrow)


def scores(transformer: Any, features: dict[str, Any]) -> torch.Tensor:
    """After `keep_scored_rows`. The library reads the last position and pads on the left. This takes any padding."""
    model, mask = transformer.model, features["attention_mask"]

    def last_token(_: Any, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        pooling = Pooling(arguments[0].shape[-1], "lasttoken")
        return pooling({"token_embeddings": arguments[0], "attention_mask": mask})["sentence_embedding"]

    with model.get_output_embeddings().register_forward_pre_hook(last_token):
        return model(**features, return_dict=True).logits
