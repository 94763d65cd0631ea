"""Cuts a config's stacks short, keeping each kind of layer in them."""

from collections.abc import Sequence

from qwen25_omni_neuron.checkpoint.config import parse_config
from qwen25_omni_neuron.standin.sizes import Config


def cut_depth(config: Config, layers: int) -> None:
    """Leaves at most `layers` layers in each stack."""
    sizes = parse_config(config, "the stand-in")
    assert sizes.speech is not None
    thinker, dit = config["thinker_config"], sizes.speech.dit
    _cut_decoder(thinker["text_config"], min(layers, sizes.thinker.num_hidden_layers))
    _cut_decoder(config["talker_config"], min(layers, sizes.speech.talker.num_hidden_layers))
    audio_depth = min(layers, sizes.audio.encoder_layers)
    thinker["audio_config"].update(encoder_layers=audio_depth, num_hidden_layers=audio_depth)
    if layers < sizes.vision.depth:
        full = _moved(sizes.vision.fullatt_block_indexes, sizes.vision.depth, layers)
        # Windowed blocks are the common kind, so the first stays one wherever there are two.
        full = sorted({max(layer, min(1, layers - 1)) for layer in full})
        thinker["vision_config"].update(depth=layers, fullatt_block_indexes=full)
    if layers < dit.num_hidden_layers:
        config["token2wav_config"]["dit_config"].update(
            depth=layers,
            num_hidden_layers=layers,
            look_ahead_layers=_moved(dit.look_ahead_layers, dit.num_hidden_layers, layers),
            look_backward_layers=_moved(dit.look_backward_layers, dit.num_hidden_layers, layers),
        )


def _cut_decoder(decoder: Config, layers: int) -> None:
    decoder["num_hidden_layers"] = layers
    decoder.pop("layer_types", None)  # one entry a layer; transformers derives it


def _moved(special: Sequence[int], depth: int, layers: int) -> list[int]:
    return sorted({layer * layers // depth for layer in special})
