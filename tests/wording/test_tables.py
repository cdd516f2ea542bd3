"""Most notes are rare, so their templates are checked against the places that make them."""

import ast
import string

from megatron_ext.wording import sentences
from support.corpus import REPOSITORY


def notes_in_the_source():
    """(where, code, names of the facts) for each Note.of with a literal code and literal keywords."""
    for path in REPOSITORY.glob("megatron_ext/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "Note.of":
                facts = {keyword.arg for keyword in node.keywords}
                if isinstance(node.args[0], ast.Constant) and None not in facts:
                    yield f"{path.name}:{node.lineno}", node.args[0].value, facts


def test_every_note_has_a_template_and_all_its_facts():
    notes = list(notes_in_the_source())
    assert len(notes) > 80
    for where, code, facts in notes:
        templates = [sentences.NOTES[code]] if code in sentences.NOTES else sentences.LOSSES[code]
        fields = [field for text in templates for _, field, _, _ in string.Formatter().parse(text) if field]
        assert {field.partition(".")[0] for field in fields} <= facts, where


def test_no_code_is_in_two_tables():
    assert sum(len(table.NOTES) for table in sentences._TABLES) == len(sentences.NOTES)
    assert sum(len(table.LOSSES) for table in sentences._TABLES) == len(sentences.LOSSES)
