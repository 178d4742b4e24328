"""The command line. Each command imports its stage only when it runs."""

import inspect
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline import __version__, console, exits
from pipeline.commands import help_topics as topics
from pipeline.console import printable
from pipeline.plugins.errors import BertfuseError
from pipeline.settings import DECLARATIONS, DEFAULT_MODEL, ENGINE, EXPORTED, FUSED, Settings, resolve

app = typer.Typer(
    cls=topics.Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Output = Annotated[Path, typer.Option("--output", "-o", help="Where to write.")]
_DEFAULT_WHEN = {"fp16": " (default)", "bf16": " (default for a model that would overflow fp16)"}


def _flag(topic: str, text: str, *flags: str, **options: Any) -> Any:
    return typer.Option(*flags, help=text, rich_help_panel=topic, show_default=False, **options)


def _option(topic: str, name: str, kind: Any, default: Any, text: str, *flags: str) -> inspect.Parameter:
    flag = name.replace("_", "-")
    switch = f"--{flag}/--no-{flag}" if kind == bool | None else f"--{flag}"
    annotation = Annotated[kind, _flag(topic, text, switch, *flags)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _options(stages: tuple[str, ...]) -> Iterator[inspect.Parameter]:
    for name, setting in DECLARATIONS.items():
        if setting.stage not in stages:
            continue
        topic = topics.topic_of(name)
        if setting.flag_per_choice:
            for choice in setting.choices:
                yield _option(
                    topic, choice, bool, False, f"{setting.help[:-1]}: {choice}{_DEFAULT_WHEN.get(choice, '')}."
                )
            continue
        text = setting.help + (f" One of: {', '.join(setting.choices)}." if setting.choices else "")
        kind = list[int] if setting.kind is list else setting.kind
        yield _option(topic, name, kind | None, None, text, *setting.aliases)
    if stages:
        yield _option(
            topics.GENERAL, "config", str | None, None, "A TOML file or the name of a preset. Flags win over it."
        )
    yield _option(topics.GENERAL, "verbose", bool, False, "Show the traceback of an error, and TensorRT's log.")


def _settings(arguments: dict[str, Any]) -> Settings:
    given = {name: arguments.pop(name) for name in DECLARATIONS if name in arguments}
    given = {name: value for name, value in given.items() if value != []}
    for name, setting in DECLARATIONS.items():
        chosen = [choice for choice in setting.choices if setting.flag_per_choice and arguments.pop(choice, False)]
        if len(chosen) > 1:
            raise BertfuseError(f"choose one of {' and '.join('--' + choice for choice in chosen)}")
        given |= {name: chosen[0]} if chosen else {}
    return resolve(arguments.pop("config"), given)


def command(name: str, *stages: str, topic: str = topics.USING) -> Callable[[Callable[..., None]], None]:
    """Registers a command. It gets the flags of these stages' settings, and their values as `settings`."""

    def register(function: Callable[..., None]) -> None:
        def run(verbose: bool, **arguments: Any) -> None:
            console.verbose = verbose
            with exits.explained(f"bertfuse {name}"):
                settings = {"settings": _settings(arguments)} if stages else {}
                function(**arguments, **settings)

        own = [each for each in inspect.signature(function).parameters.values() if each.name != "settings"]
        parameters = [*own, *_options(stages)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        app.command(name, help=function.__doc__, cls=topics.Command, rich_help_panel=topic)(run)

    return register


@command("export", "export", topic=topics.STEPS)
def _export(
    settings: Settings,
    model: Annotated[str, typer.Argument(help="A Hub name, a local folder or a demoBERT checkpoint.")] = DEFAULT_MODEL,
    output: Output = EXPORTED,
) -> None:
    """Export a HuggingFace model to ONNX, and check it against PyTorch."""
    from pipeline.stages.export import export

    export(model, output, settings)


@command("fuse", "fuse", topic=topics.STEPS)
def _fuse(
    settings: Settings,
    onnx: Annotated[Path, typer.Argument(help="An exported model.")] = EXPORTED,
    output: Output = FUSED,
) -> None:
    """Replace an ONNX file's attention, normalisation and linear layers by fused ones."""
    from pipeline.stages.fuse import fuse

    fuse(onnx, output, settings)


@command("build", "fuse", "build", "validate", topic=topics.STEPS)
def _build(
    settings: Settings, onnx: Annotated[Path, typer.Argument(help="An ONNX file.")] = FUSED, output: Output = ENGINE
) -> None:
    """Build an engine folder from an ONNX file, fused or not."""
    from pipeline.stages.build import build

    build(onnx, output, settings)


@command("validate", "validate", topic=topics.STEPS)
def _validate(
    settings: Settings,
    target: Annotated[Path, typer.Argument(help="An engine folder or a fused ONNX file.")] = ENGINE,
    reference: Annotated[Path | None, typer.Option(help="The original ONNX export, if it has moved.")] = None,
    report: Annotated[Path | None, typer.Option(help="Also write the results as one .html page.")] = None,
) -> None:
    """Check that an engine or a fused file gives the outputs of the original model."""
    from pipeline.stages.validate import validate

    validate(target, reference, settings.min_cosine, report)


@command("compile", "export", "fuse", "build", "validate", topic=topics.MAKING)
def _compile(
    settings: Settings,
    model: Annotated[str, typer.Argument(help="A Hub name, a local folder or an ONNX file.")] = DEFAULT_MODEL,
    output: Output = ENGINE,
) -> None:
    """Turn a model into a checked GPU engine: export, fuse, build and validate."""
    from pipeline.stages.compilation import compile_with

    compile_with(model, output, settings)


@command("inspect", topic=topics.CHECKING)
def _inspect(
    target: Annotated[Path, typer.Argument(help="An ONNX file or an engine folder.")] = FUSED,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a model's sizes, what is fused, what is not and why, and where each weight came from."""
    from pipeline.artifact import inspection

    description = inspection.inspect(target)
    print(json.dumps(description, indent=1) if as_json else printable(inspection.as_text(description)))


@command("run")
def _run(
    target: Annotated[Path, typer.Argument(help="An engine folder or an ONNX file.")],
    texts: Annotated[
        list[str] | None, typer.Argument(help="Without these or --input, it reads standard input.")
    ] = None,
    query: Annotated[str | None, _flag(topics.INPUT, "A query or question for each text.", "--query", "-q")] = None,
    source: Annotated[
        Path | None, _flag(topics.INPUT, "Text, CSV, TSV, JSON Lines, JSON or Parquet.", "--input", "-i")
    ] = None,
    text_column: Annotated[
        str | None,
        _flag(topics.INPUT, "The column of texts. Default: text, sentence, query or the like.", "--text-column"),
    ] = None,
    pair_column: Annotated[
        str | None, _flag(topics.INPUT, "The column of second texts, such as a reranker's passages.", "--pair-column")
    ] = None,
    prompt_name: Annotated[
        str | None, _flag(topics.PROMPTS, "A prompt saved with the model, such as query or document.", "--prompt-name")
    ] = None,
    prompt: Annotated[str | None, _flag(topics.PROMPTS, "Text to put before each text.", "--prompt")] = None,
    output: Annotated[Path | None, _flag(topics.OUTPUT, "A .jsonl, .parquet or .npy file.", "--output", "-o")] = None,
    keep: Annotated[
        list[str] | None, _flag(topics.OUTPUT, "A column to copy to the output, such as id. Repeatable.", "--keep")
    ] = None,
    on_ray: Annotated[
        bool, _flag(topics.RAY, "Spread the work over Ray: RAY_ADDRESS, or this machine.", "--ray")
    ] = False,
    workers: Annotated[
        int | None, _flag(topics.RAY, "For --ray. Default: one for each GPU.", "--workers", min=1)
    ] = None,
) -> None:
    """Give the model's answers for texts: embeddings, labels, scores, entities or answer spans."""
    from pipeline.commands.run import run
    from pipeline.text.columns import Columns

    columns = Columns(text_column, pair_column, tuple(dict.fromkeys(keep or [])))
    run(
        target,
        texts or [],
        query,
        source,
        output,
        on_ray,
        workers,
        columns=columns,
        prompt_name=prompt_name,
        prompt=prompt,
    )


@command("serve")
def _serve(
    model: Annotated[str, typer.Argument(help="An engine folder, an ONNX file, a Hub name or a model folder.")],
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8080,
    api_key: Annotated[str | None, typer.Option(help="What clients must send. Default: BERTFUSE_API_KEY.")] = None,
    max_concurrent_requests: Annotated[int | None, typer.Option(min=1, help="More get 429. Default: 512.")] = None,
    on_ray: Annotated[bool, typer.Option("--ray", help="Run on Ray Serve: RAY_ADDRESS, or this machine.")] = False,
    workers: Annotated[int | None, typer.Option(min=1, help="For --ray. Default: one for each GPU.")] = None,
) -> None:
    """Answer over HTTP, with the routes of OpenAI, Cohere and text-embeddings-inference."""
    from pipeline.commands.serve import serve

    serve(model, host, port, api_key, max_concurrent_requests, on_ray, workers)


@command("package")
def _package(
    target: Annotated[Path, typer.Argument(help="An engine folder or an ONNX file.")],
    triton: Annotated[Path, typer.Option(help="The model repository to add it to.")],
    name: Annotated[str | None, typer.Option(help="The model's name there. Default: the target's.")] = None,
) -> None:
    """Write a model for Triton Inference Server, with dynamic batching and one instance for each GPU."""
    from pipeline.deploy.triton_repository import package

    package(target, triton, name)


@command("evaluate", topic=topics.CHECKING)
def _evaluate(
    target: Annotated[Path, typer.Argument(help="An engine folder or an ONNX file.")],
    data: Annotated[Path, typer.Argument(help="SQuAD JSON, or CSV or JSON Lines with labels or scores.")],
    reference: Annotated[Path | None, typer.Option(help="The original ONNX export, if it has moved.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only so many examples, from the start.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score a model on labelled data, beside the original model."""
    from pipeline.commands import evaluate

    results = evaluate.evaluate(target, data, reference, limit)
    print(json.dumps(results, indent=1) if as_json else evaluate.as_text(results))


@command("bench", topic=topics.CHECKING)
def _bench(
    engine: Annotated[Path, typer.Argument(help="An engine folder.")] = ENGINE,
    batch_size: Annotated[
        list[int] | None, typer.Option("--batch-size", "-b", min=1, help="Texts in a batch. Repeatable.")
    ] = None,
    sequence_length: Annotated[
        list[int] | None, typer.Option("--sequence-length", "-s", min=1, help="Tokens in a text. Repeatable.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to time each shape.")] = 1.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw the results, as a .png, .svg or .pdf file.")] = None,
) -> None:
    """Time an engine: latency, throughput, GPU memory and time for each kind of fused node."""
    from pipeline.profiling import bench, bench_report

    if plot:
        bench_report.require_plot_target(plot)
    results = bench.bench(engine, batch_size or [], sequence_length or [], seconds)
    print(json.dumps(results, indent=1) if as_json else printable(bench_report.as_text(results)))
    if plot:
        bench_report.draw(results, plot)


@command("doctor", topic=topics.CHECKING)
def _doctor() -> None:
    """Report the GPU, driver, compiler, Triton and TensorRT, and which backends will work."""
    from pipeline.commands import doctor

    print(printable("\n".join(doctor.report())))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"bertfuse {__version__}")
        raise typer.Exit


@app.callback(help="Compile BERT-family models into fused GPU engines.")
def _root(version: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False) -> None:
    pass


def main() -> None:
    exits.prepare_process()
    app(prog_name="bertfuse")
