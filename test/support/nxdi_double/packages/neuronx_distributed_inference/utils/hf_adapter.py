from transformers import AutoConfig


def load_pretrained_config(model_path_or_name):
    def load_config(config):
        attributes = AutoConfig.from_pretrained(model_path_or_name).to_dict()
        attributes.pop("dtype", None)
        vars(config).update(attributes)

    return load_config
