"""Code names an event's type by its text, as users do. So a name that is mistyped must fail somewhere."""

import ast
import re
from pathlib import Path

from firstcause.eventstore.catalog import EVENT_TYPES

ROOT = Path(__file__).parents[2]
SUBJECTS = "|".join({name.partition(".")[0] for name in EVENT_TYPES})
# Other vocabularies of the same look: the attributes of spans, a notice's kind, and an event of Phaseo's.
FOREIGN_FOLDER, FOREIGN_NAMES = ROOT / "api/importers/otlp", {"write.unknown", "model.completed"}


def test_every_type_that_the_source_names_is_declared():
    named = {
        node.value
        for folder in ("api", "eventstore", "integrations", "projections", "recorder")
        for path in (ROOT / folder).rglob("*.py")
        if FOREIGN_FOLDER not in path.parents
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant)
        and re.fullmatch(rf"({SUBJECTS})\.(?!html$)[a-z_]+", str(node.value))
    }
    assert named - FOREIGN_NAMES == set(EVENT_TYPES)
