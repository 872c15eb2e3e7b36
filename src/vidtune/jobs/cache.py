"""`vidtune cache`: precomputes latents and text embeddings without training, into the cache or into tar shards."""

from vidtune.config.schema import Config
from vidtune.data.streams.shard_writer import ShardWriter
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.evaluation.held_out import prepare_held_out_loss
from vidtune.evaluation.validator import prepare_sampler
from vidtune.models.factory import open_adapter
from vidtune.objectives import TimestepSampler
from vidtune.training.dataset import TrainingDataset
from vidtune.training.epochs import resolve_epochs
from vidtune.utils import console


def run(config: Config) -> dict[str, object]:
    """Encode what `vidtune train` would with this config, and return the counts that `--json` prints."""
    if not config.data.cache and not config.data.shards_out:
        raise UserError("`vidtune cache` has nothing to do with data.cache=false. Remove that override.")
    dist = DistContext.initialize()
    resolve_epochs(config, dist)
    adapter = open_adapter(config.model)
    adapter.parts.say_notes()
    dataset = TrainingDataset.open(config, adapter, dist)
    if dataset.sources.streams and not config.data.shards_out:
        raise UserError("Shards are encoded into new shards, not into data.cache_dir. Add data.shards_out=DIR.")
    dataset.describe()
    if config.data.shards_out:
        return _write_shards(config, dataset, dist)

    # This refuses `objective.*` settings that training would, before the encoding has been paid for.
    TimestepSampler(adapter.objective(), config.objective)
    # These leave the held-out clips and the prompts of the sample videos in the cache.
    prepare_held_out_loss(config, adapter, dist, dataset.sources, dataset.store, dataset.memo)
    prepare_sampler(config, adapter, dist, dataset.sources, dataset.store)
    return {"encoded": dataset.precompute(), "skipped": dataset.report_skipped()}


def _write_shards(config: Config, dataset: TrainingDataset, dist: DistContext) -> dict[str, object]:
    writer = ShardWriter(config.data, dataset.sources, dataset.store)
    clip_counts = [count for of_rank in dist.all_gather(writer.write(dist.rank, dist.world_size)) for count in of_rank]
    console.say(f"Wrote {sum(clip_counts)} clips to {len(clip_counts)} new shards in {config.data.shards_out}")
    return {"encoded": sum(clip_counts), "shards": len(clip_counts), "skipped": dataset.report_skipped()}
