"""Single files of a data set on the Hub."""

from pathlib import Path

from ..data.errors import UserError


def download(dataset: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(dataset, file, repo_type="dataset"))
    except Exception as error:  # the client raises many unrelated types
        raise UserError(
            f"Cannot fetch {file} from {dataset} on the Hub. Name a local copy with --data. {error}"
        ) from None
