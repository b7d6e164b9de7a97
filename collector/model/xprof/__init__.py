"""XProf's `OpMetricsDb`: combining databases, and turning them into totals and back."""
