"""Upload an export to the Hugging Face Hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from ...data.errors import UserError
from .card import public_name
from .source import read_json


def check_repository(repository: str, *, public: bool) -> None:
    """Refuse a push that cannot work, would replace files, or would show a private export to everyone."""
    with _explained(f"Cannot push to '{repository}'", "Log in with `hf auth login`, or set HF_TOKEN."):
        api = HfApi()
        user = api.whoami()["name"]
    with _explained(f"Cannot push to '{repository}'"):
        try:
            found = api.model_info(repository if "/" in repository else f"{user}/{repository}")
        except RepositoryNotFoundError:
            return
    if bool(found.private) == public:
        remedy = "Leave out --public" if public else "Add --public"
        raise UserError(f"'{repository}' is {'private' if public else 'public'}. {remedy}, or name a new repository.")
    if {file.rfilename for file in found.siblings or ()} - {".gitattributes"}:
        raise UserError(f"'{repository}' already holds files, and an export overwrites nothing. Name a new one.")


def push_export(export: Path, repository: str, *, public: bool = False) -> str:
    """One commit, so the repository gets all of it or none. Returns the repository's address."""
    check_repository(repository, public=public)
    files = [file for file in sorted(export.rglob("*")) if file.is_file() and "__pycache__" not in file.parts]
    contents: dict[str, Path | bytes] = {file.relative_to(export).as_posix(): file for file in files}
    if config := read_json(export / "adapter_config.json"):
        config["base_model_name_or_path"] = public_name(config["base_model_name_or_path"])
        contents["adapter_config.json"] = json.dumps(config, indent=2).encode()
    with _explained(f"The upload to '{repository}' failed", f"The export is whole in {export}, for `hf upload`."):
        api = HfApi()
        address = api.create_repo(repository, private=not public, exist_ok=True)
        additions = [CommitOperationAdd(name, content) for name, content in contents.items()]
        api.create_commit(address.repo_id, additions, commit_message="Add the exported agent")
    return str(address)


@contextmanager
def _explained(what: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises its transport's, Xet's and built-in errors, with no common base
        raise UserError(f"{what}: {str(error).strip()}\n{remedy}".strip()) from None
