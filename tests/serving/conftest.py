import pytest

from support.overfit import save_overfitted, save_random_adapter


@pytest.fixture(scope="session")
def adder(tmp_path_factory):
    """A tiny model that has learnt a few conversations by heart, so that it really writes calls."""
    return str(save_overfitted(tmp_path_factory.mktemp("models") / "adder"))


@pytest.fixture(scope="session")
def adapters(adder, tmp_path_factory):
    return [save_random_adapter(adder, tmp_path_factory.mktemp("adapter"), seed) for seed in range(2)]
