import datetime
import random

import pytest

from prefixflow.pipeline.tasks.finding.values import Finder

TEXT = """ORDER AB-4471 between Hal-
loran   Freight, Ltd. and O\u2019Neil & Söhne, signed this 3rd day of March, 2026 at 10:30 in \ufb01nal form.
It runs for forty-two months from 04/05/2026, until 28/02/2030 or the 7. Oktober 2031. Notice: Sept. 9, 2027.
The fee is EUR 1.250.000,50, the cap $3.5 million, interest 4.25%, a loss of (900) and a refund of 12 500 CHF.
Rooms 12 5. 甲方为北京星河科技有限公司，签订于2025年6月1日。"""  # noqa: RUF001


@pytest.mark.parametrize(
    ("value", "quote"),
    [
        ("halloran freight ltd", "Hal-\nloran   Freight, Ltd"),
        ("O'Neil & Söhne", "O\u2019Neil & Söhne"),
        ("final form", "\ufb01nal form"),
        ("AB-4471", "AB-4471"),
        ("2026-03-03", "3rd day of March, 2026"),
        ("2026-03-03T00:00:00Z", "3rd day of March, 2026"),
        ("May 4, 2026", "04/05/2026"),
        ("2031-10-07", "7. Oktober 2031"),
        ("9 September 2027", "Sept. 9, 2027"),
        ("2025-06-01", "2025年6月1日"),
        ("星河科技", "星河科技"),
        (42, "forty-two"),
        (1250000.5, "EUR 1.250.000,50"),
        ("€1,250,000.50", "EUR 1.250.000,50"),
        (3_500_000, "$3.5 million"),
        ("USD 3,500,000", "$3.5 million"),
        (4.25, "4.25%"),
        (-900, "900"),
        (12500, "12 500 CHF"),
        *(
            (value, None)
            for value in ("Halloran Timber", "Hall", "Neil Söhne Ltd", "AB-447", "2026-04-05", "2026-03-04")
        ),
        *((value, None) for value in (4471, 3, 30, 40, 250, 125, "125", 425, -42, "-42", "£3.5 million", "4.2", "?")),
    ],
)
def test_a_value_is_found_in_any_spelling_and_nothing_else_is(value, quote):
    place = Finder(TEXT).find(value)
    assert (place and TEXT[slice(*place)]) == quote


def test_of_several_places_the_passage_wins_and_then_the_fields_own_words():
    text = f"Clause 12. {'Words. ' * 40}The notice period is 12 weeks. {'Words. ' * 40}Page 12"
    assert Finder(text).find(12, "notice_period")[0] == text.index("12 weeks")
    assert Finder(text).find(12, "notice_period", (len(text) - 9, len(text)))[0] == len(text) - 2


def test_planted_dates_and_sums_are_found_and_their_neighbors_are_not():
    own = random.Random(0)
    for _ in range(300):
        day, amount = datetime.date(2020, 1, 1) + datetime.timedelta(own.randrange(3000)), own.randrange(3000, 10**7)
        spelled = own.choice([f"{day:%d %B %Y}", f"{day:%b} {day.day}, {day.year}", f"{day:%d.%m.%Y}", str(day)])
        paid = own.choice([f"${amount:,}", f"{amount:,}.00", f"{amount:,} €".replace(",", "."), str(amount)])
        finder = Finder(f"Due by {spelled}, the sum of {paid}.")
        assert finder.find(str(day))
        assert finder.find(amount)
        assert not finder.find(str(day + datetime.timedelta(own.choice([-365, -31, -1, 1, 30]))))
        assert not any(map(finder.find, [amount + 1, amount * 10, str(amount)[1:] + "1"]))


@pytest.mark.parametrize(
    ("text", "found", "missing"),
    [
        ("Widget 2 150.00 300.00", [2, 150, 300], [2150]),
        ("120 340 560", [340], [12]),
        ("$5 million, $1,500 and 0.125", [5_000_000, 1500, 0.125], ["$5", "5", 1.5, "$1.50", 125]),
        ("01/01/2026-12/31/2026, 1 March 2026-28 February 2027", ["2026-12-31", "2027-02-28"], [28]),
        ("03-Mar-26, 30-60 days, a 500 m cable for $2m", ["2026-03-03", 60, 500, 2_000_000], [-60, 2]),
    ],
)
def test_cells_ranges_and_scales(text, found, missing):
    assert [value for value in found + missing if Finder(text).find(value)] == found
