"""`vidtune cache`."""

from vidtune.backends.world import World
from vidtune.config.schema import Config
from vidtune.jobs.dataset import Dataset
from vidtune.models.opening import open_adapter


def run(config: Config) -> None:
    dataset = Dataset(config, open_adapter(config.model), World.join())
    dataset.describe()
    dataset.encode()
