"""`qwen25-omni verify`."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import json_flag, load_flags, take_load_options
from qwen25_omni_neuron.cli.output import check_writable, make_folder, print_report

JUDGED = "judged"  # the folder, inside that of --listen, for the sounds that were transcribed


@click.command()
@click.argument("compiled", required=False, metavar="COMPILED")
@click.option(
    "--report",
    "path",
    metavar="FILE",
    type=click.Path(path_type=Path),
    default="verify-report.json",
    show_default=True,
    help="Where to write the report for a bug ticket.",
)
@click.option(
    "--listen",
    "sounds",
    metavar="[DIR]",
    is_flag=False,
    flag_value="",
    type=click.Path(file_okay=False),
    help="Also have the model judge its own speech. With DIR, write the sounds there to compare by ear.",
)
@load_flags
@json_flag
def verify(compiled: str | None, path: Path, sounds: str | None, as_json: bool, **options: Any) -> None:
    """Compare the model in the folder COMPILED with transformers."""
    if compiled is None:
        if not sounds:
            raise click.MissingParameter(param_hint="'COMPILED'", param_type="argument")
        compiled, sounds = sounds, ""  # in `verify --listen COMPILED`, the flag has taken the argument
    listens, folder = sounds is not None, Path(sounds) if sounds else None

    from qwen25_omni_neuron.api.omni import Omni
    from qwen25_omni_neuron.components.settings import SPEECH_COMPONENTS
    from qwen25_omni_neuron.diagnostics.verify import check_speech, listen, verify_model

    check_writable(path)
    with Omni.load(compiled, preload=False, **take_load_options(options)) as omni:
        model = omni.engine.model
        speaking = ("thinker", *SPEECH_COMPONENTS)
        if listens and not set(speaking) <= set(model.settings.components):
            model.require(*speaking, "audio")  # --listen needs the audio encoder too
        if folder:
            make_folder(folder)
        report = verify_model(model, model.progress)
        if listens and report.passed:
            report.save_and_check(path)  # so that a failure to speak loses nothing
            if folder:
                listening = listen(omni)
                _write_sounds(folder, ((name, each.numpy()) for name, each in listening.sounds.items()))
                report = replace(report, listening=listening)
                report.save_and_check(path)
            verdict = check_speech(omni)
            if folder:
                _write_sounds(folder / JUDGED, verdict.sounds())
            report = replace(report, speech=verdict)
        elif listens:
            model.progress.say("The speech is not judged until every component matches.")
    print_report(report, as_json)
    report.save_and_check(path)
    written = f" The sounds are in {folder}." if folder else ""
    model.progress.say(f"Every compiled component matches transformers. The report is in {path}.{written}")
    if report.speech:
        model.progress.say(report.speech.summary)


def _write_sounds(folder: Path, sounds: Iterable[tuple[str, Any]]) -> None:
    from qwen25_omni_neuron.cli.playback import WavWriter

    for name, sound in sounds:
        make_folder(folder)
        with WavWriter(str(folder / f"{name}.wav")) as wav:
            wav.write(sound)
