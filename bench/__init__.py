"""The benchmarks. compare.py runs them, and docs/development.md says how to add one."""
