import pytest


@pytest.fixture
def prompt_of(make_job, show, tmp_path):
    (tmp_path / "a.csv").write_text("off,zero,n,ten,share,word\nFALSE,0,007,10,0.1,NA\n")
    return lambda template: show(make_job(tmp_path / "a.csv", tasks={"a": f"<{template}>"}))


def test_csv_text_is_tested_as_what_it_spells_and_printed_as_typed(prompt_of):
    tests = ["not off", "off == false", "not zero", "word", "n == 7", "n == '007'", "n != '7'", "n in [7]", "3 < n"]
    tests += ["n < ten", "share == 0.1", "word != 0", "word > 'A'", "n | int + 1 == 8", "word + '!' == 'NA!'"]
    template = "".join(f"{{% if not ({test}) %}}{test} fails{{% endif %}}" for test in tests)
    assert "<007 FALSE 0>" in prompt_of(template + "{{ n }} {{ off }} {{ zero | default('x') }}")["text"]


@pytest.mark.parametrize(("sum", "cause"), [("n * 2", "| int"), ("n + ten", "| int"), ("word > 3", "not a number")])
def test_arithmetic_on_csv_text_fails_its_row(prompt_of, sum, cause):
    assert cause in prompt_of(f"{{{{ {sum} }}}}")["error"]
