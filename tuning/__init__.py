"""The search: spec, planner, Tune trials, ledger, statistics and the command line."""
