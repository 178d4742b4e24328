"""The tokenizer and text record of another exporter's ONNX file, from the model folder that it lies in.

The model's own library cannot load the folder here, since that would need PyTorch.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.artifact import record, routes, tokenizer
from pipeline.artifact.record import DEFAULT, DOCUMENT, QUERY, Module, Record, Refusal, Route, Task, Weight, parsed
from pipeline.passes.ir.model import Model
from pipeline.plugins.errors import BertfuseError, first_line

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Json = dict[str, Any]
_TASKS = {"SentenceTransformer": Task.EMBEDDING, "SparseEncoder": Task.SPARSE, "MultiVectorEncoder": Task.MULTI_VECTOR}
_TOKENS, _SENTENCE = "token_embeddings", "sentence_embedding"
_OLD_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Parts of the names of transformers' tokenizer classes. The generic ones take tokenizer.json as it is.
_GENERIC = ("PreTrainedTokenizerFast", "TokenizersBackend")
_WITHOUT_TOKEN_TYPES = (*_GENERIC, "Roberta", "Camembert", "DistilBert", "MPNet", "Albert", "BigBird", "RemBert")
_BERT_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def _json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise BertfuseError(f"{path.name} is not JSON ({error})") from error


def _folder_of(path: Path) -> Path:
    """Exporters leave the file in the model's folder, or in an `onnx` folder inside it."""
    here, above = path.absolute().parent, path.absolute().parent.parent
    telling = next((name for name in ("modules.json", "tokenizer.json") if (above / name).is_file()), "config.json")
    return above if here.name == "onnx" and not (here / telling).is_file() else here


def _weights(folder: Path) -> dict[str, Weight]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    if not (folder / "model.safetensors").is_file():
        raise BertfuseError(f"the module {folder.name} has no model.safetensors")
    try:
        return {name: Weight.of(values) for name, values in load_file(folder / "model.safetensors").items()}
    except SafetensorError as error:
        raise BertfuseError(f"the weights of the module {folder.name} cannot be read ({error})") from error


def _module(kind: str, folder: Path, config: Json) -> Module:
    fields: Json = {"kind": kind}
    if kind == "Pooling":
        modes = config.get("pooling_mode") or [mode for key, mode in _OLD_POOLING_KEYS.items() if config.get(key)]
        fields["modes"] = [modes] if isinstance(modes, str) else modes or ["mean"]
        fields["include_prompt"] = config.get("include_prompt", True)
    elif kind == "SpladePooling":
        fields["modes"] = [config.get("pooling_strategy", "max")]
        fields["activation"] = config.get("activation_function", "relu")
    elif kind == "Dense":
        fields["activation"] = record.activation_named(config.get("activation_function", "Tanh"))
        fields["use_residual"] = config.get("use_residual", False)
    elif kind not in ("LayerNorm", "Normalize"):
        raise BertfuseError(f"its {kind} module is not in the graph")
    return replace(parsed(Module, fields), weights=_weights(folder) if kind in ("Dense", "LayerNorm") else {})


def _modules(listed: list[tuple[str, Path]]) -> tuple[Module, ...]:
    """Each must read what the one before it gave."""
    modules, last = [], _TOKENS
    for kind, folder in listed:
        config, pools = _json(folder / "config.json"), kind.endswith("Pooling")
        modules.append(_module(kind, folder, config))
        if (reads := config.get("module_input_name", _TOKENS if pools else _SENTENCE)) != last:
            raise BertfuseError(f"its {kind} module reads {reads}, which the module before it does not give")
        last = config.get("module_output_name") or (_SENTENCE if pools else reads)
    return tuple(modules)


def _listed_modules(folder: Path) -> list[tuple[str, Path]]:
    listed = []
    for each in _json(folder / "modules.json"):
        if not each["type"].startswith("sentence_transformers."):
            raise BertfuseError(f"its module {each['type']} needs its own Python code")
        if Path(each["path"]).is_absolute() or ".." in Path(each["path"]).parts:
            raise BertfuseError(f"it keeps a module at '{each['path']}', outside its folder")
        listed.append((each["type"].rpartition(".")[2], folder / each["path"]))
    if listed and listed[0][0] not in ("Transformer", "MLMTransformer"):
        raise BertfuseError(f"its first module is a {listed[0][0]}")
    return [(kind, place) for kind, place in listed if kind != "Dropout"]


def _is_one_of(config: Json, classes: tuple[str, ...]) -> bool:
    return any(name in (config.get("tokenizer_class") or "") for name in classes)


def _configure(backend: "Tokenizer", config: Json, lowers_case: bool) -> None:
    """transformers lets tokenizer_config.json overrule tokenizer.json."""
    from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

    if not _is_one_of(config, _GENERIC) and isinstance(backend.normalizer, normalizers.BertNormalizer):
        for key in config.keys() & _BERT_NORMALIZER_KEYS:
            setattr(backend.normalizer, _BERT_NORMALIZER_KEYS[key], config[key])
    if (
        not _is_one_of(config, _GENERIC)
        and "add_prefix_space" in config
        and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel)
    ):
        backend.pre_tokenizer.add_prefix_space = config["add_prefix_space"]
    if _is_one_of(config, ("Roberta",)) and isinstance(backend.post_processor, processors.RobertaProcessing):
        for key in config.keys() & {"add_prefix_space", "trim_offsets"}:  # these move entities' starts
            setattr(backend.post_processor, key, config[key])
    added = sorted((int(index), token) for index, token in config.get("added_tokens_decoder", {}).items())
    backend.add_tokens([AddedToken(**token) for index, token in added if index >= backend.get_vocab_size()])
    if lowers_case:
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])


def _plain_route(output: str, files: dict[str, str], config: Json) -> Route:
    saved = json.loads(files.get(tokenizer.MAIN_KEY, "{}")).get("truncation") or {}
    no_types = _is_one_of(config, _WITHOUT_TOKEN_TYPES)
    fields = {
        "output": output,
        "max_length": tokenizer.as_limit(config.get("model_max_length")),
        "truncation_side": config.get("truncation_side", saved.get("direction", "right")).lower(),
        "split_special_tokens": config.get("split_special_tokens", False),
        "token_types": "token_type_ids" in config.get("model_input_names", [] if no_types else ["token_type_ids"]),
    }
    return parsed(Route, fields)


def _labels(config: Json, count: int) -> tuple[str, ...]:
    named = tuple(str(label) for _, label in sorted((int(i), label) for i, label in config.get("id2label", {}).items()))
    if named and len(named) != count:
        raise BertfuseError(f"config.json names {len(named)} labels, but the graph gives {count} logits")
    return named or record.default_labels(count)


def _of_head(model: Model, config: Json, route: Route) -> Record | None:
    """A model of transformers, or a sentence embedding with all its modules in the graph."""
    if _SENTENCE in [tensor.name for tensor in model.graph.outputs]:
        return Record(Task.EMBEDDING, {DEFAULT: replace(route, output=_SENTENCE)})
    if (task := record.task_by_outputs(model)) is None:
        return None
    if task in (Task.SPAN, Task.EMBEDDING):
        return Record(task, {DEFAULT: route})
    if task is Task.ENTITIES and any(name.endswith("ForMaskedLM") for name in config.get("architectures") or []):
        raise BertfuseError("it is a masked language model with no modules.json")
    labels = _labels(config, model.graph.outputs[0].shape[-1])
    activation = record.activation_of(config.get("problem_type"), len(labels))
    return Record(task, {DEFAULT: route}, labels=labels, activation=activation, drops_empty_pair=True)


def _with_modules(model: Model, route: Route, listed: list[tuple[str, Path]], task: Task | None) -> Route:
    """The graph ends either after the last module, or after the Transformer."""
    ranks = {tensor.name: len(tensor.shape or ()) for tensor in model.graph.outputs}
    results = [name for name in ranks if len(ranks) == 1 or name in (_SENTENCE, "logits", "scores")]
    whole = next((name for name in results if ranks[name] == 2 and name != "pooler_output"), None)
    uses_names = any(
        kind in ("Router", "Asym") or not _json(place / "config.json").get("include_prompt", True)
        for kind, place in listed
    )
    if whole and task is not Task.MULTI_VECTOR and not uses_names:
        return replace(route, output=whole)
    modules = _modules([(kind, place) for kind, place in listed if kind != "MultiVectorMask"])
    if (by_token := next((name for name, rank in ranks.items() if rank == 3), None)) is None:
        raise BertfuseError("its modules need each token's vector, which the graph does not give")
    if task is Task.MULTI_VECTOR and by_token == _TOKENS:
        raise BertfuseError(f"its output {_TOKENS} may come before its modules or after them")
    if task is not Task.MULTI_VECTOR and not any(module.modes for module in modules):
        raise BertfuseError("it has no pooling module")
    return replace(route, output=by_token, modules=modules)


def _as_reranker(found: Record, model: Model, config: Json, saved: Json) -> Record:
    route = found.routes[DEFAULT]
    widths = [next(tensor.shape[-1] for tensor in model.graph.outputs if tensor.name == route.output)]
    widths += [module.weights["linear.weight"].shape[0] for module in route.modules if module.kind == "Dense"]
    labels = record.default_labels(widths[-1]) if route.modules else _labels(config, widths[-1])
    names = [saved.get("activation_fn"), config.get("sentence_transformers", {}).get("activation_fn")]
    names += [
        config.get("sbert_ce_default_activation_function"),
        f"torch.{'Sigmoid' if len(labels) == 1 else 'Identity'}",
    ]
    activation = record.activation_named(next(name for name in names if name and name.startswith("torch.")))
    task = Task.SCORE if len(labels) == 1 else Task.LABEL
    return replace(found, task=task, labels=labels, activation=activation, needs_pairs=True)


def _read(model: Model, folder: Path, files: dict[str, str]) -> Record | None:
    """Also gives the tokenizer in `files` the settings that the library would."""
    listed = _listed_modules(folder)
    encoder = listed[0][1] if listed else folder  # early releases of sentence-transformers gave it a folder of its own
    files |= tokenizer.from_folder(encoder) | files
    config, saved = _json(encoder / "config.json"), _json(folder / "config_sentence_transformers.json")
    config = config if "model_type" in config else {}
    if saved.get("model_type") == "ColBERT" or "HF_ColBERT" in (config.get("architectures") or []):
        raise BertfuseError("it is a ColBERT model in the layout of PyLate or of Stanford's library")
    settings = _json(encoder / "sentence_bert_config.json") if listed else {}
    options = json.loads(files.get(tokenizer.CONFIG_KEY, "{}"))
    options |= {"model_max_length": settings["max_seq_length"]} if settings.get("max_seq_length") else {}
    options |= settings.get("tokenizer_args") or settings.get("processor_kwargs") or {}
    plain = _plain_route(model.graph.outputs[0].name, files, options)
    if backend := tokenizer.load(files):
        _configure(backend, options, settings.get("do_lower_case", False))
        files[tokenizer.MAIN_KEY] = backend.to_str()
    ranks_pairs = "sbert_ce_default_activation_function" in config or "sentence_transformers" in config
    if not listed and not (ranks_pairs and record.task_by_outputs(model) in (Task.SCORE, Task.LABEL)):
        return _of_head(model, config, plain)

    def id_of(word: str | None) -> Any:
        token = word or options.get("mask_token", "[MASK]")
        return backend and backend.token_to_id(token["content"] if isinstance(token, dict) else token)

    task = _TASKS.get(saved.get("model_type", "SentenceTransformer")) if listed else None
    plain = _with_modules(model, plain, listed[1:], task)
    reads = settings.get("modality_config", {}).get("text", {}).get("method_output_name", "logits")
    if plain.modules and reads not in ("last_hidden_state", "logits"):
        raise BertfuseError(f"its modules read the encoder's {reads}")
    plain = replace(plain, max_active_dims=saved.get("max_active_dims"))
    prompts = {name: text or "" for name, text in (saved.get("prompts") or {}).items()}
    prompts = {QUERY: "", DOCUMENT: ""} | prompts if task else prompts
    masks = [_json(place / "config.json") for kind, place in listed if kind == "MultiVectorMask"]
    by_name = {}
    for name in (DEFAULT, QUERY, DOCUMENT) if task else (DEFAULT,):
        route = replace(plain, prompt=routes.prompt_of(name, prompts, saved.get("default_prompt_name")))
        route = routes.with_transformer(route, name, settings, id_of)
        by_name[name] = routes.with_mask(route, name, masks[0], id_of) if masks else route
    found = Record(task or Task.SCORE, by_name, prompts, truncate_dim=saved.get("truncate_dim"))
    found = replace(found, similarity=saved.get("similarity_fn_name"))
    return found if task else _as_reranker(found, model, config, saved)


def adopt(model: Model, path: Path) -> Record | Refusal | None:
    """Adds what the folder tells to the model's metadata, and returns the record if it made one.

    A file that we wrote takes nothing but a tokenizer that it lacks.
    """
    folder = _folder_of(path)
    files = tokenizer.from_folder(path.parent) or tokenizer.from_folder(folder)
    found: Record | Refusal | None = None
    if not any(key.startswith("bertfuse.") for key in model.metadata):
        try:
            if found := _read(model, folder, files):
                found = parsed(Record, {k: v for k, v in json.loads(record.as_json(found)).items() if k != "format"})
        except (BertfuseError, ValueError, TypeError, KeyError, AttributeError) as error:
            reason = error if isinstance(error, BertfuseError) else f"a setting cannot be read ({first_line(error)})"
            found = Refusal(
                f"the folder that {path.name} lay in cannot be followed, as {reason}: "
                "give the model's folder to `bertfuse export` instead"
            )
    model.metadata = files | model.metadata | ({record.KEY: record.as_json(found)} if found else {})
    return found
