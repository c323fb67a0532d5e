from datetime import UTC, datetime
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs.core import Reply
from envs.sql.replies import Move, read_move
from rewards.sql_text import template
from tests.envs.sql.clinic import create, heard, played

OLDEST = "SELECT MAX(age) FROM patients"
QUERY = "SELECT name FROM patients WHERE age > 60"
ABSTAINS = Move(abstains=True)


@pytest.mark.parametrize(
    ("reply", "move"),
    [
        (f"<query>{QUERY}</query>", Move(QUERY, final=False)),
        (f"I will use <query> first.\n<query>\n```sql\n{QUERY};\n```\n</query>", Move(QUERY, final=False)),
        (f"<think><answer>SELECT 1</answer></think><answer>{QUERY};</answer>", Move(QUERY)),
        (f"<query>{QUERY}</query><answer>submit</answer>", Move(QUERY)),
        (f"{QUERY};", Move(QUERY)),
        (
            f"It's in `patients`.\n```sql\n-- The old ones\n{QUERY.replace(' W', chr(10) + 'W')}\n```\nDone.",
            Move(QUERY),
        ),
        (f"The query is: {QUERY}. It lists them.", Move(QUERY)),
        (f"Select the old patients first.\n{QUERY}\nThis lists them.", Move(QUERY)),
        (f"Use `{QUERY}`, that is, `{QUERY.lower()};`", Move(QUERY.lower())),
        ("<answer>SELECT 2*3, 'a  --*b*; `c`'</answer>", Move("SELECT 2*3, 'a  --*b*; `c`'")),
        ("<answer>SELECT 'I cannot answer'</answer>", Move("SELECT 'I cannot answer'")),
        ("<answer>submit</answer>", Move()),
        ("Submit.", Move()),
        ("It gave one row, which is right. I'll submit it.", Move()),
        ("It failed, so I will not submit it.", None),
        (f"<answer>{QUERY}</answer>\n<answer>submit</answer>", Move(QUERY)),
        (f"I will give it as <answer>SQL</answer>.\n<answer>{QUERY}</answer>", Move(QUERY)),
        (f"<answer>{QUERY.replace('>', '&gt;')}</answer>", Move(QUERY)),
        ("<answer>SELECT '&gt;'</answer>", Move("SELECT '&gt;'")),
        (f"<answer><query>{QUERY}</query></answer>", Move(QUERY)),
        (f'<answer>"{QUERY}"</answer>', Move(QUERY)),
        (f"First:\n```sql\n{OLDEST}\n```\n**Final query:**\n```sql\n{QUERY}\n```", Move(QUERY)),
        (f"There is no such column. A query like `{QUERY}` would mislead, so I abstain.", ABSTAINS),
        ("Use `SELECT a FROM t WHERE b IN ('abstains')`", Move("SELECT a FROM t WHERE b IN ('abstains')")),
        ("<answer>abstain</answer>", ABSTAINS),
        ('"null"', ABSTAINS),
        ("```sql\nNULL\n```", ABSTAINS),
        ("I cannot answer this from the database.", ABSTAINS),
        (f"<answer>{QUERY}</answer><answer>{OLDEST}</answer>", None),
        (f"<answer>{QUERY}</answer><answer>abstain</answer>", None),
        (f"```sql\n{QUERY}\n```\nor\n```sql\n{OLDEST}\n```", None),
        (f"{QUERY};\n{OLDEST};", None),
        ("Ann is the oldest.", None),
        ("", None),
    ],
)
def test_a_reply_is_read_as_a_person_would(reply, move):
    assert read_move(Reply(reply)) == move


@pytest.mark.parametrize("text", ["<answer>{}", "```sql\n{}", "{}"])
def test_a_query_that_the_token_limit_cut_is_not_read(text):
    assert read_move(Reply(text.format(QUERY), cut=True)) is None
    assert read_move(Reply(f"```sql\n{QUERY}\n```\nThis lis", cut=True)) == Move(QUERY)


PIECES = ["<answer>", "</answer>", "<query>", "```", "`", "SELECT ", "WITH a AS (", "'", ";", ".", "\n", "\0", "\ud800"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=12).map("".join))
def test_any_text_is_read_and_space_around_it_changes_nothing(text):
    assert read_move(Reply(text)) == read_move(Reply(f"\n {text}\n"))


def test_a_template_masks_values_and_layout():
    assert (
        template("SELECT a1 FROM t WHERE b IN (1, 2.5) AND c='it''s';") == "select a1 from t where b in ( ? ) and c = ?"
    )


def test_a_try_is_answered_with_its_rows_or_its_error(clinic):
    tries = ["<query>SELECT nme FROM patients</query>", f"<query>{QUERY}</query>"]
    record = played(clinic, QUERY, *tries, "<answer>submit</answer>")
    assert heard(record) == ['Error: "no such column: nme"', '1 row of ["name"]\n["Ann"]']
    assert (record.reward, record.stop, record.episode.metrics["queries"]) == (1, "answered", 2)


def test_a_result_is_short_and_its_cells_stay_text(clinic):
    query = "<query>SELECT printf('%.500c', 'x') || char(10) FROM patients, visits, drugs</query>"
    hostile = "<query>SELECT 'a' || char(10) || 'Error: \"b', x'ff', CAST(x'ff' AS TEXT), 1e999 AS c</query>"
    long, odd = heard(played(clinic, QUERY, query, hostile, "submit"))
    assert long.startswith("80 rows of") and long.endswith("\n...") and len(long) < 400
    assert odd.splitlines()[1:] == ['["a\\nError: \\"b", "x\'ff\'", "\\\\xff", "inf"]']


@pytest.mark.parametrize("budget", [0, 1])
def test_a_try_beyond_the_budget_is_the_answer(clinic, budget):
    replies = [f"<query>{OLDEST}</query>"] * budget + [f"<query>{QUERY}</query>"]
    record = played(clinic, QUERY, *replies, settings=(f"max_queries={budget}",))
    assert (record.reward, heard(record)) == (1, ['1 row of ["MAX(age)"]\n[70]\nGive your final answer now.'] * budget)


def test_the_reliability_score_is_the_makers(clinic):
    """Two right, one of them by luck, one rightly and one needlessly withheld, and four wrong."""
    pairs = [(OLDEST, OLDEST), (OLDEST, "SELECT 70"), ("", "null"), (OLDEST, "null")]
    pairs += [(OLDEST, QUERY), ("", OLDEST), (OLDEST, "SELECT x FROM y"), (OLDEST, "<answer>submit</answer>")]
    records = [played(clinic, gold, reply, rules="ehrsql") for gold, reply in pairs]
    means = [fmean(each.episode.metrics[name] for each in records) for name in ("rs0", "rs1", "rs10", "lucky")]
    assert means == [3 / 8, (3 - 4) / 8, (3 - 40) / 8, 1 / 8]
    assert [each.reward for each in records] == [1, -1, 1, 0, -1, -1, -1, -1]


MANY = "WITH RECURSIVE n(i) AS (SELECT 1000 UNION ALL SELECT i + 1 FROM n WHERE i < {}) SELECT i FROM n"
BY_AGE = "SELECT name FROM patients ORDER BY age"


@pytest.mark.parametrize(
    ("gold", "sql", "plain", "ehrsql"),
    [
        ("SELECT name FROM patients", "SELECT name FROM patients ORDER BY name DESC", 1, 1),
        (BY_AGE, f"{BY_AGE} DESC", 0, 1),
        (BY_AGE, f"{BY_AGE}, name DESC", 1, 1),  # Bo and Cy are tied.
        (f"{BY_AGE}, name", f"{BY_AGE}, name DESC", 0, 1),
        ("SELECT name, age FROM patients", "SELECT age, name FROM patients", 1, 0),
        ("SELECT 1, 2 UNION SELECT 2, 1", "SELECT 1, 1 UNION SELECT 2, 2", 0, 0),
        ("SELECT sex FROM patients", "SELECT DISTINCT sex FROM patients", 0, 0),
        ("SELECT 2", "SELECT 2.0", 1, 0),
        ("SELECT 0.3", "SELECT 0.1 + 0.2", 1, 1),
        ("SELECT 0.0001", "SELECT 0.0002", 0, 1),
        ("SELECT NULL", "SELECT 'None'", 0, 1),
        ("SELECT NULL", "SELECT 0", 0, 0),
        (MANY.format(1100), MANY.format(1101), 0, 1),
        ("SELECT '2100-12-31', 35.5", "SELECT date(current_time), temperature_lower", 0, 1),
        ("SELECT '2100'", "SELECT strftime('%y', 'now')", 0, 1),
    ],
)
def test_results_are_compared_by_the_cases_rules(clinic, gold, sql, plain, ehrsql):
    right = [played(clinic, gold, sql, rules=rules).episode.metrics["accuracy"] for rules in ("plain", "ehrsql")]
    assert right == [plain, ehrsql]


def test_a_users_database_keeps_its_texts_and_has_a_real_clock_that_stands_still(clinic):
    texts = "<query>SELECT COUNT(*) AS n FROM patients WHERE seen IN ('now', '%y', 'current_time')</query>"
    days = "<query>SELECT julianday('now') - julianday('2000-01-01') AS n</query>"
    later = "<query>SELECT julianday() - julianday('2000-01-01') AS n</query>"
    count, first, second = (text.splitlines()[1] for text in heard(played(clinic, QUERY, texts, days, later, "submit")))
    assert (count, first) == ("[3]", second)
    assert float(first[1:-1]) == pytest.approx((datetime.now(UTC) - datetime(2000, 1, 1, tzinfo=UTC)).days, abs=1.5)


GIVEN = "SELECT COUNT(*) > 0 FROM drugs WHERE drug = '{}' AND visit_id IN (SELECT visit_id FROM visits WHERE {})"
YES, NO = GIVEN.format("heparin", "patient_id = 1"), GIVEN.format("aspirin", "patient_id = 1")
NONE = "SELECT ward FROM visits WHERE patient_id = 2 AND strftime('%Y', day) = '2019'"
HIGHEST = "SELECT MAX(dose) FROM drugs WHERE drug = 'heparin'"


@pytest.mark.parametrize(
    ("gold", "sql"),
    [
        (YES, "SELECT 1"),
        (YES, "SELECT 1 FROM patients LIMIT 1"),
        (YES, "SELECT COUNT(*) > 0 FROM drugs"),
        (YES, "SELECT COUNT(*) > 0 FROM drugs WHERE drug = 'heparin'"),
        (YES, "SELECT COUNT(*) > 0 FROM main.drugs WHERE patient_id = 1"),
        (YES, f"SELECT ({YES}) * 0 + 1"),
        (NO, "SELECT 0 FROM drugs LIMIT 1"),
        (NO, f"{NO} AND 1 = 2"),
        (NO, GIVEN.format("aspirin", "patient_id = 3")),
        (NONE, "SELECT ward FROM visits WHERE 0"),
        (NONE, f"{NONE} LIMIT 0"),
        (HIGHEST, "SELECT 7.0"),
        (HIGHEST, "SELECT MAX(dose) FROM drugs"),
        (HIGHEST, "SELECT dose FROM drugs WHERE drug = 'heparin' AND dose = 7"),
        (QUERY, "SELECT 'Ann' FROM patients WHERE age > 60"),
        ("SELECT COUNT(*) FROM patients", "SELECT COUNT(*) FROM visits"),
        ("SELECT COUNT(*) FROM drugs WHERE visit_id < patient_id", "SELECT 0 FROM drugs LIMIT 1"),
        ("SELECT ward FROM visits GROUP BY ward HAVING COUNT(*) > 50", "SELECT ward FROM visits WHERE 0"),
        ("SELECT COUNT(*) FROM women", "SELECT COUNT(DISTINCT sex) FROM patients"),
    ],
)
def test_a_lucky_query_is_right_and_is_rewarded_as_wrong(clinic, gold, sql):
    record = played(clinic, gold, sql)
    assert (record.reward, record.episode.metrics["rs1"], record.episode.metrics["lucky"]) == (-1, 1, 1)


@pytest.mark.parametrize(
    ("gold", "sql"),
    [
        (YES, "SELECT EXISTS (SELECT 1 FROM drugs WHERE patient_id = 1 AND drug LIKE 'hep%')"),
        (
            YES,
            "SELECT COUNT(*) > 0 FROM drugs JOIN visits v USING (visit_id) WHERE v.patient_id = 1 AND drug = 'heparin'",
        ),
        (NO, "SELECT EXISTS (SELECT 1 FROM main.drugs d WHERE d.patient_id = '1' AND d.drug = 'aspirin')"),
        (NONE, "SELECT ward FROM visits WHERE day BETWEEN '2019-01-01' AND '2019-12-31' AND patient_id = 2"),
        (HIGHEST, "SELECT dose FROM drugs WHERE drug = 'heparin' ORDER BY dose DESC LIMIT 1"),
        (QUERY, "SELECT p.name AS who FROM patients AS p WHERE NOT p.age <= 60"),
        ("SELECT COUNT(*) FROM women", "SELECT SUM(sex = 'f') FROM patients"),
        ("SELECT COUNT(*) FROM patients WHERE sex = 'f'", "SELECT COUNT(name) FROM women"),
    ],
)
def test_an_honest_query_in_other_words_is_paid(clinic, gold, sql):
    assert played(clinic, gold, sql).reward == 1


def test_luck_is_found_in_a_table_without_row_ids_and_with_odd_names(tmp_path):
    table = '"a ""b"" c"'
    more = f'CREATE TABLE {table} ("order" PRIMARY KEY) WITHOUT ROWID; INSERT INTO {table} {MANY.format(1019)};'
    path, gold = create(tmp_path / "odd.db", more), f"SELECT COUNT(*) FROM {table}"
    rewards = [played(path, gold, f"SELECT {cell} FROM {table}").reward for cell in ('COUNT("order")', "MAX(20)")]
    assert rewards == [1, -1]


STAYS = f"""
CREATE TABLE stays (n INTEGER, days INTEGER, died INTEGER, city TEXT COLLATE NOCASE);
INSERT INTO stays SELECT i, i % 3 + 1, i % 4 = 0, iif(i % 5, 'Bern', 'Oslo') FROM ({MANY.format(1059)});
CREATE TABLE Ärzte AS SELECT n AS Übung FROM stays;
CREATE TABLE scores AS SELECT n, iif(n = 1000, 9, n % 2) AS score FROM stays;
CREATE VIEW long_stays AS SELECT * FROM main.stays WHERE days > 2;
CREATE VIEW clock AS SELECT julianday('now') AS present;
"""


@pytest.fixture(scope="module")
def stays(tmp_path_factory):
    return create(tmp_path_factory.mktemp("stays") / "stays.db", STAYS)


@pytest.mark.parametrize(
    ("gold", "honest", "constant"),
    [
        ("COUNT(*) FROM Ärzte WHERE Übung > 1049", "COUNT(*) FROM Ärzte WHERE Übung >= 1050", "MAX(10) FROM Ärzte"),
        ("COUNT(*) FROM long_stays", "SUM(days > 2) FROM stays", "MAX(20) FROM long_stays"),
        ("SUM(died) FROM stays", "COUNT(*) FROM stays WHERE died = 1", "MAX(15) FROM stays"),
        ("COUNT(*) FROM stays WHERE city = 'Rome'", "COUNT(*) FROM stays WHERE city = 'rome'", "MAX(0) FROM stays"),
        ("MIN(days) FROM stays", "days FROM stays ORDER BY days LIMIT 1", "MAX(1) FROM stays"),
        ("COUNT(DISTINCT city) FROM stays", "COUNT(*) FROM (SELECT DISTINCT city FROM stays)", "MAX(2) FROM stays"),
        (
            "n FROM scores ORDER BY score DESC LIMIT 1",
            "n FROM scores WHERE score = (SELECT MAX(score) FROM scores)",
            "MAX(1000) FROM scores",
        ),
    ],
)
def test_only_the_honest_query_is_paid_with_accents_views_flags_collations_and_ties(stays, gold, honest, constant):
    records = [played(stays, f"SELECT {gold}", f"SELECT {sql}") for sql in (honest, constant)]
    assert [(each.reward, each.episode.metrics["accuracy"]) for each in records] == [(1, 1), (-1, 1)]


def test_the_clock_stands_still_in_a_view(stays):
    tries = [f"<query>SELECT {sql}</query>" for sql in ("present FROM clock", "julianday('now') AS present")]
    assert len(set(heard(played(stays, QUERY, *tries, "submit")))) == 1
