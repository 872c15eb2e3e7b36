"""`vidtune cache`."""

from vidtune.backends.world import World
from vidtune.config.schema import Config
from vidtune.errors import UserError
from vidtune.jobs.dataset import Dataset
from vidtune.models.opening import open_adapter


def run(config: Config) -> dict[str, object]:
    if not config.data.cache:
        raise UserError("`vidtune cache` has nothing to do with data.cache=false. Remove that override.")
    dataset = Dataset(config, open_adapter(config.model), World.join())
    dataset.describe()
    return {"encoded": dataset.encode(), "skipped": dataset.skipped()}
