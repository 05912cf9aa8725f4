import pytest

from support.exports import assert_grpo_continues, save_peft_adapter


@pytest.mark.parametrize(
    "lora", [{"target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.1}, {"use_rslora": True, "r": 6}]
)
def test_a_plain_peft_adapter_is_continued_with_grpo(tiny_model, tmp_path, lora):
    save_peft_adapter(tiny_model(), tmp_path / "theirs", **lora)
    assert_grpo_continues(tiny_model(), tmp_path / "theirs", tmp_path)


def test_an_export_is_continued_with_grpo(tiny_model, exported, tmp_path):
    assert_grpo_continues(tiny_model(), exported, tmp_path)
