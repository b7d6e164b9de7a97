"""A run in one line."""

from collector.model.profile import Profile
from collector.proto.v1.query_pb2 import RunSummary


def summarize(name: str, profile: Profile) -> RunSummary:
    counts = {worker_name: worker.counts for worker_name, worker in profile.workers.items()}
    failures = [(own.last_failure, worker) for worker, own in counts.items() if own.failed]
    summary = RunSummary(
        name=name,
        workers=len(counts),
        cores=sum(len(worker.totals) for worker in profile.workers.values()),
        steps=profile.step_numbers.size,
        events=min(sum(core.totals.sum("count") for core in profile.cores()), 2**64 - 1),
        ops=len(profile.ops),
        failed_steps=sum(own.failed for own in counts.values()),
        incomplete_steps=sum(own.incomplete for own in counts.values()),
        dropped_steps=sum(own.dropped for own in counts.values()),
        last_seen_ns=max((own.last_seen_ns for own in counts.values()), default=0),
    )
    if failures:
        latest_failure, worker = max(failures)
        _, description = latest_failure
        summary.last_failure = f"{worker}, {description}"
    return summary
