from dataclasses import dataclass

from sdp_profile.analysis.grid import Matrix
from sdp_profile.job import Job
from sdp_profile.replay.balance import with_transfers
from sdp_profile.replay.placement import LinkSwap, nodes_spanned
from sdp_profile.replay.program import Program
from sdp_profile.text.wording import counted, duration, percent, size
from sdp_rules.rule import Finding, Passed, Rule, Skipped, Verdict, min_saving_parameter, severity_of

_COULD_CROSS = ("pipeline", "data")
_ADVICE = (
    "Give each tensor-parallel group neighbouring ranks: put its dimension last in `init_device_mesh`, "
    'as in ("pp", "dp", "tp").'
)


@dataclass(frozen=True, kw_only=True)
class TensorParallelAcrossHosts(Rule):
    """Tensor parallelism crosses hosts, although each of its groups would fit within one.

    Tensor-parallel ranks meet in every layer, and compute hides none of it. Replicas and stages can bear a slower link.
    The usual cause is the order of a device mesh, whose last dimension is the one that stays within a host.

    The saving comes from a replay in which the two dimensions swap links, each at the speed that the other showed.
    Where every dimension crosses hosts, nothing shows the speed within one, and there is only an upper bound. A tensor
    group that is larger than a host is not judged, because no order would help.

    Put the tensor dimension last in `init_device_mesh`.
    """

    min_saving: float = min_saving_parameter(5)

    def check(self, job: Job) -> Verdict:
        if job.layout is None or job.layout.tensor == 1:
            return Skipped("the job is not tensor-parallel")
        if job.order is None:
            return Skipped(job.replay_obstacle or "")
        program = job.order.program
        roles = program.wiring.transfers["role"]
        crosses = nodes_spanned(program.wiring, job.order.transfers.nodes) > 1
        inward = crosses & (roles == "tensor").to_numpy()
        if not inward.any():
            return Passed("each tensor-parallel group is within a host")
        if program.wiring.transfers["group_size"][inward].max() > job.ranks["node"].value_counts().max():
            return Passed("a tensor-parallel group has more ranks than a host")
        within = {role: ~crosses & (roles == role).to_numpy() for role in _COULD_CROSS}
        swaps = {role: LinkSwap(program, inward, outward) for role, outward in within.items() if outward.any()}
        if not swaps:
            return self._unpriced(job, program, inward)
        savings_s = {role: job.saving_s(swap) or 0.0 for role, swap in swaps.items()}
        role = max(savings_s, key=lambda role: savings_s[role])
        share = job.share(savings_s[role])
        if not share * 100 >= self.min_saving:
            return Passed(f"keeping tensor parallelism within hosts would save {percent(share)} of the step")
        swap = swaps[role]
        return Finding(
            severity=severity_of(share),
            cause="communication",
            ranks=job.all_ranks,
            saving_s=savings_s[role],
            summary=f"Tensor parallelism crosses hosts, while {role} parallelism stays within them.",
            evidence=(
                f"Its {_calls(program, inward)} a step reach {size(swap.bytes_s(inward))}/s between hosts. "
                f"Within a host, the job's other transfers reach {size(swap.bytes_s(swap.outward))}/s.",
            ),
            advice=_ADVICE,
            fix=swap,
            loss="communication",
        )

    def _unpriced(self, job: Job, program: Program, inward: Matrix) -> Verdict:
        """Every dimension crosses hosts, so nothing shows how fast the link within one is."""
        most_s = job.saving_s(lambda workload: with_transfers(workload, program.transfer_s * ~inward[:, None]))
        if most_s is None:
            return Skipped(job.replay_obstacle or "")
        if job.share(most_s) * 100 < self.min_saving:
            return Passed(f"tensor parallelism's transfers cost {percent(job.share(most_s))} of the step")
        return Finding(
            cause="communication",
            ranks=job.all_ranks,
            summary="Tensor parallelism crosses hosts, although each of its groups would fit within one.",
            evidence=(
                f"With its {_calls(program, inward)} a step on a faster link, the step would be shorter by at most "
                f"{duration(most_s)}. No other dimension stays within a host to show the speed there.",
            ),
            advice=_ADVICE,
            loss="communication",
        )


def _calls(program: Program, transfers: Matrix) -> str:
    return counted(round(program.wiring.rank_share[transfers].sum()), "collective")
