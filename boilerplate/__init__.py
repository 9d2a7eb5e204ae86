"""Templates and references of the methods text.

Each macro describes the step of the same name. Its argument `p` contains the step's parameters,
`settings`, `software` versions, `atlases` and the names of all `steps`. Write Markdown and cite as
`[@key]`. Each sentence must be self-contained: if scans differ, its scan count is appended to it.
"""
