"""A table that inherits its answers gives the same ones, and reads only the rows that changed."""

import random

import pytest

from ballast.model.table import Table

read = []


def scaled(row, factor):
    read.append(row)
    return None if row % 3 == 1 else row * factor


def is_odd(row):
    return row % 2


def following(table, rows):
    return Table(rows, table, [name for name in rows if table.rows.get(name) != rows[name]])


def test_its_answers_are_those_of_a_walk_over_every_row():
    chance, table, given = random.Random(0), Table({}), []
    for _ in range(2000):
        names = chance.sample("abcdefgh", chance.randint(5, 8))
        rows = {
            n: table.rows.get(n, 0) if chance.random() < 0.7 else chance.randrange(9) for n in names
        }
        table = following(table, rows)
        # Now and then a question is not asked, or is asked twice.
        for factor in chance.choices([2, 2, 2, 5], k=chance.randint(0, 2)):
            expected = {name: row * factor for name, row in rows.items() if row % 3 != 1}
            given.append((table.column(scaled, factor), expected))
            assert list(table.where(is_odd).items()) == [(n, r) for n, r in rows.items() if r % 2]
            assert table.column(is_odd) == {name: row % 2 for name, row in rows.items()}
    assert all(column == expected for column, expected in given)


def test_it_reads_a_row_again_only_if_that_or_what_is_given_has_changed():
    first = Table({"a": 1, "b": 2, "c": 3})
    first.column(scaled, 2)
    read.clear()
    second = following(first, {"a": 1, "c": 5, "d": 6})
    assert second.column(scaled, 2) == second.column(scaled, 2) == {"c": 10, "d": 12}
    assert read == [5, 6]
    following(second, second.rows).column(scaled, 3)
    assert read == [5, 6, 1, 5, 6]


def test_names_come_back_in_its_order_without_those_that_have_no_row():
    assert list(Table({"z": 1, "a": 2, "m": 3}).among(["m", "gone", "z"])) == ["z", "m"]


def test_a_question_that_can_read_anything_else_is_refused():
    now, table = 5, Table({"a": 1})
    for test in (lambda row: row < now, lambda row, now=now: row < now, table.among):
        with pytest.raises(TypeError, match="not its argument"):
            table.where(test)
