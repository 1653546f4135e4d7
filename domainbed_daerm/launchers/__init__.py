"""The `parallel` and `slurm` launchers. Each takes a list of shell commands, one per job.

They know neither driver. Whoever launches says what each job needs, in a `Needs`.
"""
