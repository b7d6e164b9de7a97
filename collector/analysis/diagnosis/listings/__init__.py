"""The answers of `stragglers` and `regressions`: the findings of `diagnose`, by worker and by what rose."""
