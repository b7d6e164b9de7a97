"""The two listings of a profile's findings."""

from collector.analysis.diagnosis.diagnose import diagnose
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.listings.rises import list_rises
from collector.analysis.diagnosis.listings.workers import list_workers


def stragglers_of(profile, now_ns=None):
    job = Job(profile, now_ns)
    return list_workers(job, diagnose(job))


def regressions_of(profile):
    job = Job(profile)
    return list_rises(job, diagnose(job))
