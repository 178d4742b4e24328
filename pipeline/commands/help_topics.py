"""Groups the commands and flags of `--help` by topic, in plain text."""

from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup

from pipeline.settings import DECLARATIONS

MAKING, STEPS, USING, CHECKING = "Make an engine", "The steps of compile", "Use it", "Check it"
INPUT, PROMPTS, OUTPUT, RAY = "Input", "Prompts", "Output", "Several GPUs or machines"
MODEL, SIZES, PRECISION, HARDWARE = "The model", "Batch size and length", "Precision", "GPU and backend"
CALIBRATION, CHECKS, PLUGINS, GENERAL = "Calibration, for --fp8 and --int8", "Checks", "Plugins", "General"
_ARGUMENTS, _OPTIONS = "Arguments", "Options"
_ORDER = (
    *(MAKING, USING, CHECKING, STEPS),
    *(_ARGUMENTS, _OPTIONS, INPUT, PROMPTS, OUTPUT, RAY),
    *(MODEL, SIZES, PRECISION, CALIBRATION, HARDWARE, CHECKS, PLUGINS, GENERAL),
)
_BY_STAGE = {"export": MODEL, "fuse": CHECKS, "build": HARDWARE, "validate": CHECKS}
_BY_WORD = {
    "batch_size": SIZES,
    "sequence_length": SIZES,
    "precision": PRECISION,
    "calib": CALIBRATION,
    "accuracy_budget": CALIBRATION,
    "plugin": PLUGINS,
    "padding": PLUGINS,
}


def topic_of(setting: str) -> str:
    return next((topic for word, topic in _BY_WORD.items() if word in setting), _BY_STAGE[DECLARATIONS[setting].stage])


def _write(formatter: Any, entries: Iterable[tuple[str, tuple[str, str] | None]]) -> None:
    listed = list(entries)
    for topic in _ORDER:
        if rows := [row for own, row in listed if own == topic and row]:
            with formatter.section(topic):
                formatter.write_dl(rows)


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        def topic(parameter: Any) -> str:
            if parameter.param_type_name == "argument":
                return _ARGUMENTS
            return GENERAL if "--help" in parameter.opts else parameter.rich_help_panel or _OPTIONS

        _write(formatter, ((topic(each), each.get_help_record(ctx)) for each in self.get_params(ctx)))


class Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        commands: dict[str, Any] = dict(self.commands)
        _write(formatter, ((each.rich_help_panel, (name, each.help)) for name, each in commands.items()))
