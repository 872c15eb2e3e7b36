"""The typed config of a job. Nothing here imports torch.

`schema` declares every key. `compose` builds a config from overrides and YAML files, and `validate` checks it and fills
in the defaults that depend on other keys. `mistakes`, `suggestions`, `yaml_files` and `diagnosis` word the errors.
"""
