"""What validation costs, which ranks do it, and what it waits for."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sdp_profile.analysis.inference import VALIDATION_PHASES
from sdp_profile.analysis.pauses import total_s, validation_by_rank, validation_passes
from sdp_profile.model.observations import LoaderPass
from sdp_profile.model.run import Run

_COLLECTIVES = ("torch.distributed.distributed_c10d.", "torch.distributed.c10d_logger.")


@dataclass(frozen=True, eq=False)
class ValidationCost:
    """Seconds are those of the whole job."""

    passes: pd.DataFrame  # see `validation_passes`
    own_s: pd.Series  # by rank, without its waits for the others
    input_s: pd.Series  # by rank: the part of that which waited for a loader
    loader_pass: LoaderPass | None  # of those that were described, the one that loaded for longest
    same_samples: bool  # all ranks validate on them
    training_data_share: float  # of its batches, those that come from the loader that trains

    @property
    def total_s(self) -> float:
        return total_s(self.passes)

    @property
    def count(self) -> int:
        return max(round(self.passes["count"].sum()), 1)

    @property
    def recurring_s(self) -> float:
        """Without what the first and the last pass take beyond any other: warming up, or a final test and the exit."""
        seconds = self.passes["seconds"]
        if len(seconds) < 3:
            return self.total_s
        return total_s(self.passes.assign(seconds=seconds.clip(upper=seconds.iloc[1:-1].max())))

    @property
    def first_extra_input_s(self) -> float:
        """How much longer the first pass waited for its loader than the later ones usually do."""
        first_s, *later_s = self.passes["input_s"]
        return max(float(first_s - np.median(later_s)), 0.0) if later_s else 0.0


def validation_cost(run: Run) -> ValidationCost | None:
    passes = validation_passes(run)
    if passes.empty:
        return None
    by_rank = validation_by_rank(run)
    ranks = np.unique(run.ranks["rank"])

    def summed(column: str) -> pd.Series:
        return (by_rank[column] * by_rank["count"]).groupby(by_rank["rank"]).sum().reindex(ranks, fill_value=0.0)

    own_s = summed("seconds") * (1 - _share_in_collectives(run).reindex(ranks).fillna(0))
    described = [one for one in run.passes if one.purpose == "validation" and one.batches]
    longest = max(described, key=lambda one: (one.load_s or 0.0, one.batches), default=None)
    same_samples = _on_same_samples(described, longest, len(ranks))
    return ValidationCost(passes, own_s, summed("input_s"), longest, same_samples, _training_data_share(run, described))


def _training_data_share(run: Run, described: list[LoaderPass]) -> float:
    """By one pass over each loader, since only the first few passes are described."""
    training = {one.loader_number for one in run.passes if one.purpose == "training"} - {None}
    batches = {one.loader_number: one.batches for one in described if one.batches}
    if not batches:
        return np.nan
    return sum(count for loader, count in batches.items() if loader in training) / sum(batches.values())


def _share_in_collectives(run: Run) -> pd.Series:
    """For each rank. One that waits for its peers within a pass is timed as validating, but its samples show it."""
    samples = run.lines[run.lines["phase"].isin(VALIDATION_PHASES)]
    waiting = [number for number, stack in enumerate(run.stacks) if stack.library.startswith(_COLLECTIVES)]
    waited_s = (samples["seconds"] * samples["stack"].isin(waiting)).groupby(samples["rank"]).sum()
    return waited_s / samples["seconds"].groupby(samples["rank"]).sum()


def _on_same_samples(described: list[LoaderPass], longest: LoaderPass | None, ranks: int) -> bool:
    if longest is None or ranks == 1:
        return False
    samples = {digest for batch in longest.digests for digest in batch}
    if len(samples) < 2:  # constant data looks the same however it is shared out
        return False
    alike = [one for one in described if (one.attempt, one.digests) == (longest.attempt, longest.digests)]
    is_sharded = longest.sampler_epoch is not None  # only a DistributedSampler has one
    return not is_sharded and len({one.rank for one in alike}) == ranks
