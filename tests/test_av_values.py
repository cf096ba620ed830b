"""Database cells: from what people type, to the kernel's form, and back."""

import datetime
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from siyuan_mcp import CODECS, Failure, condition_test, dump_cell, filled, load_cell, show_cell

# Hours east of UTC, from Pago Pago to Fiji.
OFFSETS = (-11, -8, -3.5, 0, 1, 5.75, 8, 12)


def stored(kind, typed):
    return dump_cell(kind, filled(CODECS[kind].parse(typed)))


def read_back(kind, typed):
    return show_cell(kind, load_cell(kind, stored(kind, typed)))


@pytest.fixture
def move_to(monkeypatch):
    if not hasattr(time, "tzset"):
        pytest.skip("the time zone of a process cannot be changed here")

    def move(hours):
        minutes = round(abs(hours) * 60)
        monkeypatch.setenv("TZ", f"XXX{'-' if hours > 0 else '+'}{minutes // 60}:{minutes % 60:02}")
        time.tzset()

    yield move
    monkeypatch.undo()
    time.tzset()


def in_the_app(typed, hours):
    zone = datetime.timezone(datetime.timedelta(hours=hours))
    return datetime.datetime.fromtimestamp(stored("date", typed)["date"]["content"] / 1000, zone).isoformat(" ")


@pytest.mark.parametrize(
    ("kind", "typed", "shown"),
    [
        ("text", "  two\r\nlines ", "two\nlines"),
        ("text", 12, "12"),
        ("phone", 5550100, "5550100"),
        ("phone", "+1 (555) 010-0000", "+1 (555) 010-0000"),
        ("number", "12", 12),
        ("number", " -0.5 ", -0.5),
        ("number", "\u22123", -3),
        ("number", "0", 0),
        ("number", "1,234.5", 1234.5),
        ("number", "1,234,567", 1234567),
        ("number", "1e3", 1000),
        ("number", 2024.0, 2024),
        ("checkbox", "yes", True),
        ("checkbox", "TRUE", True),
        ("checkbox", 1, True),
        ("checkbox", "是", True),
        ("checkbox", "No", False),
        ("checkbox", False, False),
        ("date", "2027-03-04", "2027-03-04"),
        ("date", "2027/3/4", "2027-03-04"),
        ("date", "2027年3月4日", "2027-03-04"),
        ("date", "1969-07-20", "1969-07-20"),
        ("date", "2027-03-04 15:30", "2027-03-04 15:30"),
        ("date", "2027-03-04T00:00", "2027-03-04 00:00"),
        ("date", "2027-03-04T15:30:10.250Z", "2027-03-04 15:30"),
        ("date", "2027-03-04T01:30:00+08:00", "2027-03-03 17:30"),
        ("date", 1804174200000, "2027-03-04 15:30"),
        ("date", "2027-03-04 to 2027-03-06", "2027-03-04 → 2027-03-06"),
        ("date", "2027-03-04/2027-03-06", "2027-03-04 → 2027-03-06"),
        ("date", "2027-03-04 → 2027-03-06", "2027-03-04 → 2027-03-06"),
        ("date", ["2027-03-04 09:00", "2027-03-04 10:00"], "2027-03-04 09:00 → 2027-03-04 10:00"),
        ("select", "Wait, then see", "Wait, then see"),
        ("select", 2024, "2024"),
        ("mSelect", "a, b,a", ["a", "b"]),
        ("mSelect", "甲、乙", ["甲", "乙"]),
        ("mSelect", ["a, b", "c"], ["a, b", "c"]),
        ("mSelect", [], None),
        ("mAsset", "assets/a.png", ["assets/a.png"]),
        ("mAsset", [{"type": "file", "content": "assets/a.pdf", "name": "A"}], ["assets/a.pdf"]),
    ],
)
def test_a_value_as_people_type_it_reads_back_plainly(kind, typed, shown):
    result = read_back(kind, typed)
    assert (result, type(result)) == (shown, type(shown))


@pytest.mark.parametrize(
    ("kind", "typed", "cause"),
    [
        ("text", {"a": 1}, "expected text"),
        ("number", "twelve", "not a number"),
        ("number", "1,234", "decimal mark"),
        ("number", "1.234,5", "not a number"),
        ("number", "nan", "not a number"),
        ("number", "1e999", "not a number"),
        ("number", True, "not a number"),
        ("checkbox", "maybe", "neither"),
        ("checkbox", 2, "neither"),
        ("date", "03/04/2027", "year first"),
        ("date", "next week", "year first"),
        ("date", "2027-02-30", "not a date"),
        ("date", "2027-03-04 25:00", "not a date"),
        ("date", 2027, "not a date"),
        ("date", True, "not a date"),
        ("date", 1804174200, "milliseconds"),
        ("date", "2027-03-06 to 2027-03-04", "earlier"),
        ("date", ["2027-03-04", "2027-03-05", "2027-03-06"], "range"),
        ("date", [], "range"),
        ("mAsset", "javascript:alert(1)", "assets/"),
    ],
)
def test_an_unfit_or_ambiguous_value_is_refused_with_its_cause(kind, typed, cause):
    with pytest.raises(Failure, match=cause):
        stored(kind, typed)


@pytest.mark.parametrize("kind", CODECS)
def test_an_emptied_cell_reads_as_empty(kind):
    assert load_cell(kind, dump_cell(kind, None)) is None


def test_an_asset_is_an_image_or_a_named_file():
    assert stored("mAsset", ["assets/a.PNG", "assets/b.pdf"])["mAsset"] == [
        {"type": "image", "name": "", "content": "assets/a.PNG"},
        {"type": "file", "name": "b.pdf", "content": "assets/b.pdf"},
    ]


@pytest.mark.parametrize("hours", [*OFFSETS, -12, 14])
def test_days_and_times_are_the_same_in_the_app_in_every_time_zone(move_to, hours):
    move_to(hours)
    for typed in ("2027-01-01", "2028-02-29", "2027-12-31 23:59", "2027-01-01 00:00"):
        assert in_the_app(typed, hours).startswith(typed)
        assert read_back("date", typed) == typed


@pytest.mark.parametrize("hours", OFFSETS[:-1])
def test_a_day_written_by_a_server_in_utc_is_that_day_in_an_app_elsewhere(hours):
    assert in_the_app("2027-03-04", hours).startswith("2027-03-04")


@pytest.mark.parametrize("hours", OFFSETS)
def test_a_day_picked_in_the_app_is_stored_at_midnight_and_reads_as_that_day(move_to, hours):
    move_to(hours)
    midnight = {"content": 1804118400000 - round(hours * 3_600_000), "isNotEmpty": True, "isNotTime": True}
    assert show_cell("date", load_cell("date", {"date": midnight})) == "2027-03-04"


@given(st.floats(-1e15, 1e15).map(lambda number: round(number, 20)))
def test_a_number_survives_to_20_decimal_places(number):
    assert read_back("number", number) == number


@given(st.dates(datetime.date(1971, 1, 1), datetime.date(2999, 1, 1)))
def test_every_day_survives(day):
    assert read_back("date", day.isoformat()) == day.isoformat()


@given(st.sampled_from(sorted(set(CODECS) - {"relation"})), st.text() | st.integers() | st.lists(st.text(), max_size=3))
def test_any_input_is_taken_or_refused_but_never_crashes(kind, typed):
    try:
        cell = filled(CODECS[kind].parse(typed))
    except Failure:
        return
    assert load_cell(kind, dump_cell(kind, cell)) == cell
    show_cell(kind, cell)


@pytest.mark.parametrize(
    ("kind", "cell", "op", "value", "holds"),
    [
        ("number", 9, "<", "10", True),
        ("number", 0, "empty", None, False),
        ("number", None, "<", 10, False),
        ("number", None, "!=", 10, True),
        ("text", "Hello", "contains", "ELL", True),
        ("select", "Todo", "=", "todo", True),
        ("mSelect", ["art", "maths"], "contains", "math", False),
        ("mSelect", ["art", "maths"], "!=", "art", False),
        ("checkbox", False, "=", "no", True),
        ("checkbox", True, "not_empty", None, True),
        ("date", "2027-03-04 23:30", "=", "2027-03-04", True),
        ("date", "2027-03-04 23:30", ">", "2027-03-04", False),
        ("date", "2027-03-04", "<", "2027/3/10", True),
        ("date", "2027-03-04 09:00", "<", "2027-03-04 10:00", True),
        ("date", "2001-01-01", "<", "today", True),
        ("rollup", 9, "<", 10, True),
        ("rollup", 9, "<", "10", True),
    ],
)
def test_conditions_compare_by_the_type_of_the_column(kind, cell, op, value, holds):
    condition = SimpleNamespace(column="C", op=op, value=value)
    assert condition_test({"name": "C", "type": kind}, condition)(cell) is holds
