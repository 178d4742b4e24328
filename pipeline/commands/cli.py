"""The command line. Each command imports its stage only when it runs."""

import inspect
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline import __version__, console, exits
from pipeline.console import printable
from pipeline.plugins.errors import BertfuseError
from pipeline.settings import DECLARATIONS, DEFAULT_MODEL, ENGINE, EXPORTED, FUSED, Settings, resolve

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Output = Annotated[Path, typer.Option("--output", "-o", help="Where to write.")]


def _option(name: str, kind: Any, default: Any, text: str, *flags: str) -> inspect.Parameter:
    flag = name.replace("_", "-")
    switch = f"--{flag}/--no-{flag}" if kind == bool | None else f"--{flag}"
    annotation = Annotated[kind, typer.Option(switch, *flags, help=text, show_default=False)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _options(stages: tuple[str, ...]) -> Iterator[inspect.Parameter]:
    for name, setting in DECLARATIONS.items():
        if setting.stage not in stages:
            continue
        if setting.flag_per_choice:
            default = getattr(Settings, name)
            for choice in setting.choices:
                yield _option(
                    choice, bool, False, f"{setting.help[:-1]}: {choice}{' (default)' * (choice == default)}."
                )
            continue
        text = setting.help + (f" One of: {', '.join(setting.choices)}." if setting.choices else "")
        kind = list[int] if setting.kind is list else setting.kind
        yield _option(name, kind | None, None, text, *setting.aliases)
    if stages:
        yield _option("config", str | None, None, "A TOML file or the name of a preset. Flags win over it.")
    yield _option("verbose", bool, False, "Show the traceback of an error, and TensorRT's log.")


def _settings(arguments: dict[str, Any]) -> Settings:
    given = {name: arguments.pop(name) for name in DECLARATIONS if name in arguments}
    given = {name: value for name, value in given.items() if value != []}
    for name, setting in DECLARATIONS.items():
        chosen = [choice for choice in setting.choices if setting.flag_per_choice and arguments.pop(choice, False)]
        if len(chosen) > 1:
            raise BertfuseError(f"choose one of {' and '.join('--' + choice for choice in chosen)}")
        given |= {name: chosen[0]} if chosen else {}
    return resolve(arguments.pop("config"), given)


def command(name: str, *stages: str) -> Callable[[Callable[..., None]], None]:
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
        app.command(name, help=function.__doc__)(run)

    return register


@command("export", "export")
def _export(
    settings: Settings,
    model: Annotated[str, typer.Argument(help="A Hub name, a local folder or a demoBERT checkpoint.")] = DEFAULT_MODEL,
    output: Output = EXPORTED,
) -> None:
    """Export a HuggingFace model to ONNX, and check it against PyTorch."""
    from pipeline.stages.export import export

    export(model, output, settings)


@command("fuse", "fuse")
def _fuse(settings: Settings, onnx: Annotated[Path, typer.Argument()] = EXPORTED, output: Output = FUSED) -> None:
    """Fuse an ONNX file into plugin nodes."""
    from pipeline.stages.fuse import fuse

    fuse(onnx, output, settings)


@command("build", "fuse", "build", "validate")
def _build(settings: Settings, onnx: Annotated[Path, typer.Argument()] = FUSED, output: Output = ENGINE) -> None:
    """Build an engine folder from an ONNX file, fused or not."""
    from pipeline.stages.build import build

    build(onnx, output, settings)


@command("validate", "validate")
def _validate(
    settings: Settings,
    target: Annotated[Path, typer.Argument(help="An engine folder or a fused ONNX file.")] = ENGINE,
    reference: Annotated[Path | None, typer.Option(help="The unfused export, if not the recorded one.")] = None,
    report: Annotated[Path | None, typer.Option(help="Also write the results as one .html page.")] = None,
) -> None:
    """Compare an engine or a fused file with the export in onnxruntime."""
    from pipeline.stages.validate import validate

    validate(target, reference, settings.min_cosine, report)


@command("compile", "export", "fuse", "build", "validate")
def _compile(
    settings: Settings,
    model: Annotated[str, typer.Argument(help="A Hub name, a local folder or an ONNX file.")] = DEFAULT_MODEL,
    output: Output = ENGINE,
) -> None:
    """Export, fuse, build and validate."""
    from pipeline.stages.compilation import compile_with

    compile_with(model, output, settings)


@command("inspect")
def _inspect(
    target: Annotated[Path, typer.Argument(help="An ONNX file or an engine folder.")] = FUSED,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the architecture, what is fused, what is left and why, and the weight map."""
    from pipeline.artifact import inspection

    description = inspection.inspect(target)
    print(json.dumps(description, indent=1) if as_json else printable(inspection.as_text(description)))


@command("run")
def _run(
    target: Annotated[Path, typer.Argument(help="An engine folder or an ONNX file.")],
    texts: Annotated[
        list[str] | None, typer.Argument(help="Without these or --input, it reads standard input.")
    ] = None,
    query: Annotated[str | None, typer.Option("--query", "-q", help="A query or question for each text.")] = None,
    source: Annotated[Path | None, typer.Option("--input", "-i", help="Text, JSON Lines, CSV or Parquet.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .jsonl, .parquet or .npy file.")] = None,
    on_ray: Annotated[
        bool, typer.Option("--ray", help="Spread the work over Ray: RAY_ADDRESS, or this machine.")
    ] = False,
    workers: Annotated[int | None, typer.Option(min=1, help="For --ray. Default: one for each GPU.")] = None,
) -> None:
    """Give the model's answers for texts: embeddings, labels, scores, entities or answer spans."""
    from pipeline.commands.run import run

    run(target, texts or [], query, source, output, on_ray, workers)


@command("package")
def _package(
    target: Annotated[Path, typer.Argument(help="An engine folder or an ONNX file.")],
    triton: Annotated[Path, typer.Option(help="The model repository to add it to.")],
    name: Annotated[str | None, typer.Option(help="The model's name there. Default: the target's.")] = None,
) -> None:
    """Write a model for Triton Inference Server, with dynamic batching and one instance for each GPU."""
    from pipeline.deploy.triton_repository import package

    package(target, triton, name)


@command("evaluate")
def _evaluate(
    target: Annotated[Path, typer.Argument(help="An engine folder or an ONNX file.")],
    data: Annotated[Path, typer.Argument(help="SQuAD JSON, or CSV or JSON Lines with labels or scores.")],
    reference: Annotated[Path | None, typer.Option(help="The unfused export, if not the recorded one.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only so many examples, from the start.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score a model on labelled data, beside its float reference."""
    from pipeline.commands import evaluate

    results = evaluate.evaluate(target, data, reference, limit)
    print(json.dumps(results, indent=1) if as_json else evaluate.as_text(results))


@command("bench")
def _bench(
    engine: Annotated[Path, typer.Argument(help="An engine folder.")] = ENGINE,
    batch_size: Annotated[list[int] | None, typer.Option("--batch-size", "-b", min=1, help="Repeatable.")] = None,
    sequence_length: Annotated[
        list[int] | None, typer.Option("--sequence-length", "-s", min=1, help="Repeatable.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to time each shape.")] = 1.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw the results, as a .png, .svg or .pdf file.")] = None,
) -> None:
    """Time an engine: latency, throughput, GPU memory and time per plugin."""
    from pipeline.profiling import bench, bench_report

    if plot:
        bench_report.require_plot_target(plot)
    results = bench.bench(engine, batch_size or [], sequence_length or [], seconds)
    print(json.dumps(results, indent=1) if as_json else printable(bench_report.as_text(results)))
    if plot:
        bench_report.draw(results, plot)


@command("doctor")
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
