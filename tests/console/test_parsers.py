"""The Markdown and CSV parsers, called in the page."""

import csv
import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

RENDER_SCRIPT = """async (text) => {
  const [{ renderMarkdown }, { h }] = await Promise.all([import("/console/markdown.js"), import("/console/dom.js")]);
  return h("div", renderMarkdown(text)).innerHTML;
}"""
PARSE_SCRIPT = """async (text) => (await import("/console/delimited.js")).parseDelimited(text, 100)"""
LINK = '<a href="{0}" title="{0}" target="_blank" rel="noopener noreferrer">{1}</a>'
ALLOWED_TAGS = "p|h[2-6]|hr|pre|code|blockquote|ul|ol|li|div|table|thead|tbody|tr|th|td|strong|em|del|a"


@pytest.fixture(scope="module")
def page(shared_console):
    shared_console.page.goto(shared_console.server.url)
    return shared_console.page


@pytest.mark.parametrize(
    ("text", "expected_html"),
    [
        ("# A\r\nb **c *d*** ~~e~~", "<h2>A</h2><p>b <strong>c <em>d</em></strong> <del>e</del></p>"),
        ("2 * 3 * 4, my_file_name, _so_, \\*x\\*", "<p>2 * 3 * 4, my_file_name, <em>so</em>, *x*</p>"),
        ("`*a*` ``b`c``", "<p><code>*a*</code> <code>b`c</code></p>"),
        ("```sh\n# not yet closed\n\tx", "<pre><code># not yet closed\n\tx</code></pre>"),
        ("3. a\n   - b\n\n4. c", '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>'),
        ("1. a\n   ```\n   b\n   ```", '<ol start="1"><li><p>a</p><pre><code>b</code></pre></li></ol>'),
        ("> a\n---", "<blockquote><p>a</p></blockquote><hr>"),
        ("See https://a.test/b_c_d.", f"<p>See {LINK.format('https://a.test/b_c_d', 'https://a.test/b_c_d')}.</p>"),
        ('[a](https://a.test/(b) "c")', f"<p>{LINK.format('https://a.test/(b)', 'a')}</p>"),
        (
            "So:\n| a | b |\n|:--|--:|\n| `c\\|d` | |",
            '<p>So:</p><div class="table-scroller"><table>'
            '<thead><tr><th scope="col">a</th><th scope="col">b</th></tr></thead>'
            "<tbody><tr><td><code>c|d</code></td><td></td></tr></tbody></table></div>",
        ),
    ],
)
def test_markdown_is_rendered(page, text, expected_html):
    assert page.evaluate(RENDER_SCRIPT, text) == expected_html


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*"*_`[]()!|->#\\ \n\t", "```", "1. ", "<b>", "](javascript:x)", "](http://a)", "z"])))
def test_arbitrary_markdown_yields_only_allowed_elements(page, fragments):
    html = page.evaluate(RENDER_SCRIPT, "".join(fragments * 3))
    assert all(re.fullmatch(ALLOWED_TAGS, tag) for tag in re.findall(r"<(\w+)", html))
    assert all(url.startswith("http://a") for url in re.findall(r'href="([^"]*)', html))


@pytest.mark.parametrize(
    "delimiter", ["> ", "- ", "**a ", "*a ", "[a](", "[", "`` `", "`", " _a", "http://", "\t", "|-", "a\n"]
)
def test_unclosed_delimiters_do_not_hang_or_overflow_stack(page, delimiter):
    assert "the end" in page.evaluate(RENDER_SCRIPT, f"{delimiter * 100_000} the end `")


@settings(max_examples=60)
@given(st.lists(st.lists(st.text('aé "\n', max_size=5), min_size=3, max_size=3), min_size=1), st.sampled_from(",;\t"))
def test_csv_round_trip(page, rows, delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(rows)
    assert page.evaluate(PARSE_SCRIPT, buffer.getvalue()) == rows


@pytest.mark.parametrize("text", ["a;b\n1,5;2", "sep=;\r\na;b\r\n\r\n1,5;2\r\n", 'a,b\r"1,5",2\r'])
def test_decimal_comma_is_not_a_delimiter(page, text):
    assert page.evaluate(PARSE_SCRIPT, text) == [["a", "b"], ["1,5", "2"]]
