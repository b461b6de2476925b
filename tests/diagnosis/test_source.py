import ast
import gc

from lightning_resilience.diagnosis.source import syntax_tree


def test_a_parse_is_not_upset_by_another_that_a_collection_lets_in(tmp_path):
    def parse_as_a_traceback_does(*_):
        ast.parse("f(x)")

    (script := tmp_path / "train.py").write_text("x = f(g(1))\n" * 2000)
    gc.callbacks.append(parse_as_a_traceback_does)
    try:
        tree = syntax_tree(str(script))
    finally:
        gc.callbacks.remove(parse_as_a_traceback_does)
    assert len(tree.body) == 2000
