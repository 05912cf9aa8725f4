"""Recipes, overrides and pipelines. Nothing here loads a model."""

import re

import pytest

from support.recipe_reference import PAGE, current_page
from support.training import main
from tooltune.cli.init import RECIPES, shipped_recipes
from tooltune.data.errors import UserError
from tooltune.train.recipe import dump_recipe, load_recipe, load_training

SFT = "stage: sft\nmodel: m\ndataset: d.jsonl\n"
GRPO = "stage: grpo\nmodel: m\nenvironment: shop\n"
PIPELINE = "model: m\nenvironment: shop\nstages:\n  - stage: sft\n  - stage: grpo\n"


@pytest.fixture
def load(tmp_path):
    def loaded(text, overrides=""):
        (tmp_path / "mine.yaml").write_bytes(text.encode())
        return load_training(tmp_path / "mine.yaml", overrides.split())

    return loaded


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (SFT + "learning_rat: 0.1", "", "unknown key 'learning_rat'. Did you mean 'learning_rate'"),
        (SFT + "lora: {lora_alfa: 8}", "", "lora: unknown key 'lora_alfa'. Did you mean 'lora_alpha'"),
        (SFT + "batch_size: 0", "", r"batch_size: .*greater than or equal to 1 \(got 0\)"),
        (SFT + "learning_rate: .nan", "", "learning_rate: "),
        (SFT + "learning_rate: 0,001", "", "learning_rate: .*number"),
        (SFT + "max_steps: yes", "", "max_steps: .*number"),
        (SFT + "model: other", "", "'model' is given twice"),
        (SFT + "lora:\n\tr: 8", "", "not valid YAML"),
        (SFT + "beta: 0.1", "", "unknown key 'beta'"),
        (SFT + "warmup_steps: 2\nlr_scheduler_type: constant", "", "constant_with_warmup"),
        (SFT, "--lora.r 0", "lora.r: "),
        (SFT, "--max_step 3", "Did you mean 'max_steps'"),
        (SFT, "--max_steps", "max_steps: .*number"),
        (SFT, "--max_steps 3 4", "Unexpected argument '4'"),
        (SFT, "--stage sfft", "Did you mean 'sft'"),
        ("stage: sft\nmodel: m", "", "give a `dataset`"),
        ("model: m\nbatch_size: 2", "", "`batch_size` needs a `stage`"),
        ("", "", "key: value"),
        (GRPO + "top_p: 0.9", "", "biases its gradient"),
        (GRPO + "num_generations: 1", "", "num_generations: "),
        (GRPO + "engine: scripted", "", "training samples on"),
        (PIPELINE, "--dpo.beta 1", "no dpo stage"),
        (PIPELINE, "--beta 1", "stage sft: unknown key 'beta'"),
        (PIPELINE, "--grpo.lora.r 4", "lora.r must match"),
        (PIPELINE, "--grpo.output_dir there", "top of a pipeline"),
        (PIPELINE + "    output_dir: there", "", "top of a pipeline"),
        ("stages: [absent.yaml]", "", "no recipe at .*absent.yaml"),
    ],
)
def test_a_mistake_is_named(load, text, overrides, message):
    with pytest.raises(UserError, match=message):
        load(text, overrides)


@pytest.mark.parametrize("written", ["1e-5", "1E-5", "1.0e-5", "0.00001", "'1e-5'"])
def test_a_learning_rate_in_any_spelling(load, written):
    assert load(f"{SFT}learning_rate: {written}").learning_rate == 1e-5


def test_a_file_saved_on_windows(load):
    text = (RECIPES / "sft.yaml").read_text()
    assert load("\ufeff" + text.replace("\n", "\r\n")) == load(text)


def test_overrides(load):
    overrides = "--lora.r=64 --learning-rate 1e-5 --output_dir 007 --load_in_4bit --dataset.validation 0.1"
    recipe = load(SFT + "max_steps: 9", f"{overrides} --max_steps null --lora.target_modules [q_proj,v_proj]")
    assert (recipe.lora.r, recipe.lora.target_modules, recipe.learning_rate) == (64, ["q_proj", "v_proj"], 1e-5)
    assert (recipe.output_dir, recipe.load_in_4bit, recipe.max_steps) == ("007", True, None)
    assert (recipe.dataset.sources[0].path, recipe.dataset.validation) == ("d.jsonl", 0.1)


def test_a_dataset_is_replaced_by_either_name(load):
    for text, key in ((SFT, "path"), (SFT.replace("d.jsonl", "{path: d.jsonl}"), "sources")):
        assert [source.path for source in load(text, f"--dataset.{key} new").dataset.sources] == ["new"]


def test_overrides_alone_are_a_recipe():
    recipe = load_recipe(None, ["--model", "m", "--environment", "shop", "--environment.sandbox", "monty"])
    assert (recipe.model, recipe.environment.name, recipe.environment.sandbox.name) == ("m", "shop", "monty")


def test_a_pipeline_chains_its_stages(load):
    pipeline = load(PIPELINE + "  - stage: grpo\n", "--output_dir out --grpo.max_steps 5 --max_steps 3")
    assert [(stage.adapter, stage.output_dir, stage.max_steps) for stage in pipeline.stages] == [
        (None, "out/sft", 3),
        ("out/sft", "out/grpo", 5),
        ("out/grpo", "out/grpo-2", 5),
    ]


def test_a_pipeline_overrides_a_recipe_that_it_names_but_not_its_own_stages(load, tmp_path):
    (tmp_path / "first.yaml").write_text(SFT)
    pipeline = load("model: shared\nstages: [first.yaml, {stage: sft, dataset: d, model: own}]")
    assert [stage.model for stage in pipeline.stages] == ["shared", "own"]


@pytest.mark.parametrize("text", [SFT, GRPO + "num_iterations: 3", PIPELINE, SFT + "adapter: a/b\nlora: {r: 4}"])
def test_a_resolved_recipe_reads_back(load, text):
    assert load(dump_recipe(load(text))) == load(text)


@pytest.mark.parametrize(
    "file", [f for f in RECIPES.rglob("*.yaml") if f.parent.name != "launchers"], ids=lambda f: f.name
)
def test_a_shipped_recipe_is_python_and_a_damaged_one_fails(file):
    text = file.read_text()
    first, *middle, last = text.splitlines()
    assert "launch" in compile(text, file.name, "exec").co_names
    with pytest.raises(SyntaxError):
        compile("\n".join([first, *middle]), file.name, "exec")
    with pytest.raises((SyntaxError, NameError)):
        exec("\n".join([*middle, last]), {})


@pytest.mark.parametrize("name", shipped_recipes())
def test_init_copies_a_recipe_that_loads(name, tmp_path, monkeypatch):
    main(["init", str(tmp_path / "new"), "--from", name])
    monkeypatch.chdir(tmp_path / "new")
    assert load_training(shipped_recipes()[name].name).output_dir.startswith("runs/")
    assert (tmp_path / "new/launchers/zero3.yaml").is_file()


def test_init_never_overwrites(tmp_path):
    (tmp_path / "grpo.yaml").write_text("mine")
    with pytest.raises(SystemExit, match="already there"):
        main(["init", str(tmp_path)])
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("grpo.yaml", "mine")]
    with pytest.raises(SystemExit, match="Did you mean 'mirau-14b'"):
        main(["init", str(tmp_path), "--from", "mirau"])


def test_the_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == current_page(), "Run: python tests/support/recipe_reference.py"


def test_the_examples_in_the_reference_load(load):
    examples = re.findall("```yaml\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    assert [load(example).output_dir for example in examples] == ["runs/mine", "runs/agent"]
