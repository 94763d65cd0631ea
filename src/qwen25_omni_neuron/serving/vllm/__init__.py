"""An earlier path of the vLLM worker, which saved commands still name."""
