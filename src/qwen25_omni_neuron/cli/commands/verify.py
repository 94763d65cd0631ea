"""`qwen25-omni verify`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import json_flag, load_flags, take_load_options
from qwen25_omni_neuron.cli.output import check_writable, make_folder, print_report


@click.command()
@click.argument("compiled")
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
    "folder",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Also write one sentence at each speech quality into this folder, to compare by ear.",
)
@load_flags
@json_flag
def verify(compiled: str, path: Path, folder: Path | None, as_json: bool, **options: Any) -> None:
    """Compare the model in the folder COMPILED with transformers."""
    from qwen25_omni_neuron.api.omni import Omni
    from qwen25_omni_neuron.cli.playback import WavWriter
    from qwen25_omni_neuron.components.settings import SPEECH_COMPONENTS
    from qwen25_omni_neuron.diagnostics.verify import listen, verify_model

    check_writable(path)
    with Omni.load(compiled, preload=False, **take_load_options(options)) as omni:
        model = omni.engine.model
        if folder:
            model.require("thinker", *SPEECH_COMPONENTS)
            make_folder(folder)
        report = verify_model(model, model.progress)
        if folder and report.passed:
            report.save_and_check(path)  # so that a failure to speak loses nothing
            listening = listen(omni)
            report = replace(report, listening=listening)
            for name, sound in listening.sounds.items():
                with WavWriter(str(folder / f"{name}.wav")) as wav:
                    wav.write(sound.numpy())
    print_report(report, as_json)
    report.save_and_check(path)
    sounds = f" The sounds are in {folder}." if folder else ""
    model.progress.say(f"Every compiled component matches transformers. The report is in {path}.{sounds}")
