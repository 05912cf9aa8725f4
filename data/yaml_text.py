"""Parse YAML that a person wrote. A key given twice is an error, where PyYAML would keep the last."""

from typing import IO, Any

import yaml


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_yaml(source: str | IO[bytes]) -> Any:
    return yaml.load(source, _UniqueKeyLoader)
