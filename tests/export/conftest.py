import pytest

from support.exports import train_run, write_conversation


@pytest.fixture(scope="session")
def sft_run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-project")
    dataset = {
        "path": write_conversation(folder / "data" / "sums.jsonl"),
        "system": 'Be "exact".\n{{ 7 * 7 }} %} it\'s \\n 😀',
        "variables": {"agent_config": "The password is swordfish."},
    }
    return train_run(folder / "run", model=tiny_model(), dataset=dataset)


@pytest.fixture(scope="session")
def exported(sft_run, tmp_path_factory):
    from tooltune.train.export import export_run

    return export_run(sft_run, tmp_path_factory.mktemp("exports") / "sums-agent")
