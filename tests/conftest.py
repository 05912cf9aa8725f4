import os
from functools import cache
from pathlib import Path

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def corpus():
    if not (folder := os.environ.get("TOOLTUNE_CORPUS")):
        pytest.skip("set TOOLTUNE_CORPUS to the folder of public data sets")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TOOLTUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("qwen3")` is the folder of a small random model with a small ChatML tokenizer."""
    from support.models import save_tiny_model

    @cache
    def folder(architecture="llama"):
        return str(save_tiny_model(architecture, tmp_path_factory.mktemp(architecture)))

    return folder
