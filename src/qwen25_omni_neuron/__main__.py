from qwen25_omni_neuron.cli.main import main

main()
