"""The backends. Each module has `plan(problem, forced)`, which returns a `Plan` or raises
`BackendError` with its reason for refusing; `composer(composition)`, which does the same with a
`Composer`; and `status()`, a line for `fastdw info`.
"""
