"""The words of a finding: what its cause means, and what to try."""

from collections.abc import Sequence

from collector.analysis.diagnosis.causes.explain import Explanation
from collector.analysis.diagnosis.findings import Cause, Finding, FindingKind
from collector.model.units import duration

_NAMES_SHOWN = 4

_ACTIVITIES = {
    Cause.INPUT: "Waiting for data",
    Cause.GC: "Garbage collection",
    Cause.CHECKPOINT: "Writing checkpoints",
    Cause.EVALUATION: "Evaluation",
    Cause.COMPILE: "Compiling",
    Cause.CONTENTION: "Waiting for a CPU",
    Cause.LINK: "Waiting in collectives",
}

ADVICE = {
    Cause.OP: "Compare the op's input shapes with those of a quick step or worker; if they agree, check the device.",
    Cause.PYTHON: "Make that code cheaper, run it less often, or move it to another thread or process.",
    Cause.INPUT: "Check the disk or network that the data comes from, or raise num_workers and prefetch_factor.",
    Cause.GC: "Call gc.freeze() after set-up, or gc.disable() and collect on all workers at the same step.",
    Cause.CHECKPOINT: "Save less often, or in the background, as torch.distributed.checkpoint.async_save does.",
    Cause.EVALUATION: "Evaluate less often or on less data, and spread it over all workers.",
    Cause.COMPILE: "Run with TORCH_LOGS=recompiles or JAX_LOG_COMPILES=1, then pad the shapes that vary.",
    Cause.CONTENTION: "Look for other processes on the host, and for more threads or loaders than it has cores.",
    Cause.THROTTLED: "Check the device's cooling and power with `nvidia-smi -q -d PERFORMANCE`, or drain its node.",
    Cause.LINK: "Test the network between the hosts, as with nccl-tests, and check whether more data is being sent.",
    Cause.LAUNCH: "Launch fewer kernels: use torch.compile, CUDA graphs, a fused optimizer or larger batches.",
    Cause.SYNC: "Keep results on the device: call .item(), .cpu() and print on tensors only every so many steps.",
    Cause.UNKNOWN: "Run `opcollector capture` and `opcollector stacks` to see where the time goes.",
}


def finding_of(
    kind: FindingKind,
    seen: str,
    why: Explanation,
    *,
    workers: Sequence[str] = (),
    share: float = 0.0,
    since_step: int | None = None,
    until_step: int | None = None,
) -> Finding:
    """`seen` is the first sentence, without its full stop. The explanation gives the second, and the advice."""
    return Finding(
        kind=kind,
        cause=why.cause,
        sentence=f"{seen}. {reason(why)}".rstrip(),
        advice=ADVICE[why.cause],
        share=share,
        workers=tuple(workers),
        since_step=since_step,
        until_step=until_step,
        op=why.op,
        line=why.line,
        evidence=why.evidence,
    )


def reason(why: Explanation) -> str:
    evidence = why.evidence
    where = f" at {why.line}" if why.line else ""
    usual = "on its peers" if evidence.peers else "otherwise"
    if why.cause is Cause.CHECKPOINT and evidence.vital != "checkpoint_ns":
        return f"The time goes to writing checkpoints{where}."
    if why.cause in _ACTIVITIES:
        within = f" in {why.op}" if why.op else ""
        figures = f"{duration(evidence.value)}, against {duration(evidence.usual)} {usual}"
        return f"{_ACTIVITIES[why.cause]}{within}{where} takes {figures}."
    if why.cause is Cause.THROTTLED:
        return f"The device is throttled to {evidence.value:,.0f} MHz, against {evidence.usual:,.0f} MHz {usual}."
    if why.cause is Cause.OP and why.op:
        # The op's figure is of the profiled steps alone, and so can be the larger.
        if evidence.op_excess_ns >= evidence.excess_ns:
            return f"{why.op}{where} accounts for all of that."
        return f"{why.op}{where} takes {duration(evidence.op_excess_ns)} more."
    if why.cause is Cause.OP:
        return f"The time goes to ops{where}."
    if why.cause is Cause.PYTHON:
        return f"The time is spent outside any op,{where}." if where else "The time is spent outside any op."
    return f"The time is spent{where}." if where else ""


def names_of(workers: Sequence[str]) -> str:
    """Such as "rank-1", "rank-1 and rank-2", or "rank-1, rank-2, rank-3 and 5 more"."""
    if len(workers) > _NAMES_SHOWN:
        shown = _NAMES_SHOWN - 1
        return f"{', '.join(workers[:shown])} and {len(workers) - shown:,} more"
    if len(workers) > 1:
        return f"{', '.join(workers[:-1])} and {workers[-1]}"
    return workers[0]


def period(since_step: int, until_step: int | None) -> str:
    return f"since step {since_step:,}" if until_step is None else f"in steps {since_step:,} to {until_step:,}"


def took(subjects: int, until_step: int | None) -> str:
    """The verb for so many subjects, in the tense of an open or an ended finding."""
    if until_step is not None:
        return "took"
    return "has taken" if subjects == 1 else "have taken"
