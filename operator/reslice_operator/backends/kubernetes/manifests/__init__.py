"""Renders JobSets. Jinja2 sees only our own skeleton; the user's pod template is merged in as data."""
