"""The porting guide shows only code that the examples run."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def unindented(code):
    return "\n".join(line.strip() for line in code.splitlines() if line.strip())


def test_each_recipe_is_an_excerpt_of_an_example():
    examples = [unindented(path.read_text()) for path in ROOT.glob("workload/examples/*/train.py")]
    recipes = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "porting.md").read_text(), re.DOTALL)
    assert recipes
    assert [recipe for recipe in recipes if not any(unindented(recipe) in example for example in examples)] == []
