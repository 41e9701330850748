"""Reads a job file's YAML the way its author meant it."""

import re
from pathlib import Path
from typing import Any

import yaml

from prefixflow.pipeline.errors import JobError

_TAG = "tag:yaml.org,2002:"
_TEXT_KEYS = {
    *("prompt", "system", "stop", "user", "assistant"),
    *("id", "keep", "document", "messages"),
    *("model", "revision", "input", "context"),
}
"""Keys whose values are text even when they look like `1.10`, `007` or `true`."""
_FREE_FORM_KEYS = {"tools", "chat_template_options"}
_UNQUOTED_TEMPLATE = re.compile(rb"^[ -]*\w+: +\{[{%]", re.MULTILINE)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            loader = yaml.SafeLoader(file)
            if isinstance(node := loader.get_single_node(), yaml.MappingNode):
                _keep_text(node, is_text=False, free_form=False, seen=set())
                keys: dict[str, Any] = loader.construct_document(node)
                return keys
    except OSError as error:
        raise JobError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        unquoted = _UNQUOTED_TEMPLATE.search(path.read_bytes())
        hint = "\nA value that starts with {{ or {% needs quotes around it." if unquoted else ""
        raise JobError(f"{path} is not valid YAML: {error}{hint}") from None
    raise JobError(f"{path}: a job file is a list of 'key: value' lines, starting with model and input")


def _keep_text(node: yaml.Node, is_text: bool, free_form: bool, seen: set[int]) -> None:
    """Retag the scalars that YAML would turn into numbers, dates or booleans against the author's intent."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, yaml.ScalarNode):
        kind = node.tag.removeprefix(_TAG)
        is_word = kind == "bool" and node.value.lower() not in ("true", "false")
        if is_word or kind in ("timestamp", "value") or (is_text and kind in ("bool", "int", "float")):
            node.tag = _TAG + "str"
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _keep_text(item, is_text, free_form, seen)
    else:
        names = set()
        for key, value in node.value:
            name = key.value if isinstance(key, yaml.ScalarNode) else None
            if name is not None and key.tag != _TAG + "merge":
                if name in names:
                    raise yaml.MarkedYAMLError(problem=f"the key '{name}' is repeated", problem_mark=key.start_mark)
                names.add(name)
                key.tag = _TAG + "str"
            # A task may be named like any key, and only `keep` holds text in a mapping.
            holds_text = is_text or (name in _TEXT_KEYS and (name == "keep" or not isinstance(value, yaml.MappingNode)))
            _keep_text(value, holds_text and not free_form, free_form or name in _FREE_FORM_KEYS, seen)
