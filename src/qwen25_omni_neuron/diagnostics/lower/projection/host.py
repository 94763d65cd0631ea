"""What the projection assumes of the host."""

from qwen25_omni_neuron.diagnostics.lower.projection.device import Range

# For each second of speech: our vocoder in float32, from `bench` on two AMD EPYC cores (Zen 3).
VOCODER_CORE_SECONDS = 1.24
VOCODER_LAG_FRAMES = 34  # `Vocoder.reach`, at the real sizes
# A trn2 has 12 vCPUs for each chip. At best each is worth such a core; at worst two of them are.
HOST_CORES = Range(12, 6)
# Sampling, padding and copies. The source of the device's timings puts sampling at under 2 ms a step.
HOST_SECONDS_A_CALL = Range(0, 2e-3)
