import json
import shlex
import shutil
from importlib.resources import files

import pytest
import yaml
from huggingface_hub import ModelCard
from transformers import AutoTokenizer, GenerationConfig

from support.exports import CONVERSATION, TOOL, export_command, save_peft_adapter, train_run, write_conversation
from tooltune.data.chat_format import ChatFormat
from tooltune.data.errors import UserError
from tooltune.data.openai_format import to_row
from tooltune.data.trajectory import Message, Trajectory
from tooltune.train.export import export_run, exporting
from tooltune.train.export.commands import describe_deployment
from tooltune.train.recipe import load_training
from tooltune.train.run import train
from tooltune.ui.target import find_target

ENVIRONMENT = {"name": "support.adding:Terse", "options": {"count": 2}}


def served_prompt(export, messages, **variables):
    row = to_row(Trajectory(messages, [TOOL]))
    return AutoTokenizer.from_pretrained(export).apply_chat_template(
        row["messages"], tools=row["tools"], add_generation_prompt=True, return_dict=False, **variables
    )


def test_the_template_supplies_the_trained_system_prompt_and_variables(sft_run, exported, tiny_model):
    dataset = yaml.safe_load((sft_run / "recipe.yaml").read_bytes())["dataset"]
    chat, history = ChatFormat.load(tiny_model(), "mirau"), CONVERSATION[:-1]
    trained = Trajectory([Message("system", dataset["system"]), *history], [TOOL], dataset["variables"])
    assert served_prompt(exported, history) == chat.prompt(trained)

    own = Trajectory([Message("system", "Mine."), *history], [TOOL], {"agent_config": "Other."})
    assert served_prompt(exported, own.messages, **own.variables) == chat.prompt(own)


def test_tooltune_itself_opens_an_export(sft_run, exported, tiny_model, tmp_path):
    system = yaml.safe_load((sft_run / "recipe.yaml").read_bytes())["dataset"]["system"]
    merged = export_run(exported, tmp_path / "merged", "merged")
    for folder, model in ((exported, tiny_model()), (merged, str(merged))):
        settings = find_target(str(folder)).settings
        assert (settings.model, settings.dialect, settings.agent.system_prompt) == (model, "mirau", system)


@pytest.mark.parametrize(("dialect", "top_p", "penalty"), [("mirau", 1, 1), ("mirothinker", 0.95, 1.05)])
def test_sampling_defaults_and_stop_tokens_replace_the_base_models(tiny_model, tmp_path, dialect, top_p, penalty):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    GenerationConfig(do_sample=True, temperature=0.7, top_k=20, repetition_penalty=1.3).save_pretrained(base)
    save_peft_adapter(base, tmp_path / "adapter")
    config = GenerationConfig.from_pretrained(
        export_run(tmp_path / "adapter", tmp_path / "m", "merged", dialect=dialect)
    )
    assert (config.temperature, config.top_p, config.repetition_penalty, config.top_k) == (1, top_p, penalty, 512)
    assert AutoTokenizer.from_pretrained(base).convert_ids_to_tokens(config.eos_token_id) == ["<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "parser"), [("qwen2_5", "hermes"), ("qwen3", "hermes"), ("qwen3_6", "qwen3_coder")]
)
def test_a_native_export_says_how_its_calls_are_read(tiny_model, tmp_path, template, parser):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    (base / "chat_template.jinja").write_bytes((files("trl") / "chat_templates" / f"{template}.jinja").read_bytes())
    save_peft_adapter(base, tmp_path / "adapter")

    export = export_run(tmp_path / "adapter", tmp_path / "out", dialect="native")

    assert f"--tool-call-parser {parser}" in describe_deployment(export).commands["vLLM"]
    assert (export / "chat_template.jinja").read_text() == (base / "chat_template.jinja").read_text()
    assert "tool_calls" in AutoTokenizer.from_pretrained(export).response_template["fields"]


def test_the_card_holds_no_local_path_or_prompt(sft_run, exported, tiny_model):
    card = ModelCard.load(exported / "README.md")
    assert card.data.library_name == "peft"
    assert card.data.base_model is None
    assert "| SFT | `sums.jsonl`" in card.text
    for private in ("private-project", "swordfish", "exact", str(exported.parent), tiny_model()):
        assert private not in card.content
    naming_the_base = [
        file.name for file in exported.rglob("*") if file.is_file() and tiny_model().encode() in file.read_bytes()
    ]
    assert naming_the_base == ["adapter_config.json"]


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("someone/tool-calls-v1.5:train", "someone/tool-calls-v1.5:train"),
        ("clients/acme.jsonl", "acme.jsonl"),
        ("https://me:hunter2@data.example/a/rows.jsonl?token=hunter2", "rows.jsonl"),
        ("/data/a|b`c.jsonl", "a b c.jsonl"),
    ],
)
def test_the_card_names_data_without_its_location(sft_run, tmp_path, source, shown):
    run = shutil.copytree(sft_run, tmp_path / "run")
    recipe = yaml.safe_load((run / "recipe.yaml").read_bytes())
    recipe["dataset"]["sources"][0]["path"] = source
    (run / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert f"| SFT | `{shown}`" in (export_run(run, tmp_path / "out") / "README.md").read_text()


def test_the_card_follows_a_moved_pipeline_back_to_the_run_before_it(sft_run, tmp_path):
    shared = {"adapter": str(sft_run), "max_steps": 1, "max_completion_length": 4, "environment": ENVIRONMENT}
    stages = [
        {"stage": "sft", "dataset": write_conversation(tmp_path / "more.jsonl")},
        {"stage": "grpo", "batch_size": 1, "num_generations": 2},
    ]
    (tmp_path / "both.yaml").write_text(yaml.safe_dump(shared | {"stages": stages, "output_dir": str(tmp_path / "a")}))
    train(load_training(tmp_path / "both.yaml"))

    card = (export_run((tmp_path / "a").rename(tmp_path / "b"), tmp_path / "out") / "README.md").read_text()

    rows = [line for line in card.splitlines() if line.startswith(("| SFT", "| GRPO"))]
    assert [row.split("`")[1] for row in rows] == ["sums.jsonl", "more.jsonl", "support.adding:Terse"]
    assert "success 0.000 → 0.000 on 2 tasks" in rows[-1]


def test_a_checkpoint_does_not_claim_the_finished_runs_scores(tiny_model, tmp_path):
    keys = {"dataset": write_conversation(tmp_path / "rows.jsonl"), "environment": ENVIRONMENT, "save_steps": 1}
    run = train_run(tmp_path / "run", model=tiny_model(), max_completion_length=4, **keys)
    card = (export_run(run / "checkpoint-1", tmp_path / "out") / "README.md").read_text()
    assert "| 1 | 0.01 | not measured |" in card


def test_commands_survive_a_shell_and_name_files_that_exist(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "my agent; $HOME")
    commands = describe_deployment(folder).commands
    assert list(commands) == ["tooltune", "ms-swift", "vLLM", "SGLang"]
    words = {server: shlex.split(command.replace("\\\n", "")) for server, command in commands.items()}
    assert f"my-agent-HOME={folder}" in words["vLLM"]
    for server, flag in (("ms-swift", "--external_plugins"), ("vLLM", "--tool-parser-plugin")):
        assert (folder / words[server][words[server].index(flag) + 1]).is_file()


def test_every_file_is_as_readable_as_the_folder(exported):
    modes = {file.stat().st_mode & 0o777 for file in exported.rglob("*") if file.is_file()}
    assert modes == {exported.stat().st_mode & 0o666}


def test_an_export_overwrites_nothing(sft_run, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, notes, sft_run / "adapter"):
        with pytest.raises(SystemExit, match="overwrites nothing"):
            export_command(sft_run, "-o", target)
    assert list(tmp_path.iterdir()) == [notes]
    assert notes.read_text() == "mine"


def test_an_empty_folder_is_filled(sft_run, tmp_path):
    assert (export_run(sft_run, tmp_path) / "adapter_model.safetensors").is_file()


def test_an_interrupted_export_leaves_nothing(sft_run, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        assert not (tmp_path / "out").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(exporting, "write_card", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export_run(sft_run, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_moved_base_model_is_named_with_an_option(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    save_peft_adapter(base, tmp_path / "adapter")
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="--model"):
        export_run(tmp_path / "adapter", tmp_path / "out", dialect="mirau")
    export_command(tmp_path / "adapter", "-o", tmp_path / "out", "--dialect", "mirau", "--model", moved)
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_bytes())["base_model_name_or_path"] == str(moved)


def test_mistakes_get_one_message(sft_run, tiny_model, tmp_path):
    save_peft_adapter(tiny_model(), tmp_path / "plain")
    for arguments, message in [
        ([tmp_path / "nowhere"], "There is no folder"),
        ([tiny_model()], "there is no adapter"),
        ([tmp_path / "plain"], "--dialect"),
        ([sft_run, "--dialect", "mirothinker"], "trained in the mirau dialect"),
        ([sft_run, "--dtype", "bfloat16"], "--format merged"),
        ([sft_run, "--public"], "--push"),
    ]:
        with pytest.raises(SystemExit, match=message):
            export_command(*arguments, "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()
