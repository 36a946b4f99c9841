"""nbgrader extensions that collect submissions, and grade them even if they are damaged.

A course's `nbgrader_config.json` and `nbgrader_config.py` refer to these modules by name, and `ood course`
never rewrites those files, so the names that they use must stay importable.
"""
