"""Templates render byte for byte as transformers renders them, or are refused by name."""

import datetime
import json
import subprocess

import chats
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils import chat_template_utils

NOW = datetime.datetime(2031, 3, 4, 5, 6, 7)
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


class Clock(datetime.datetime):
    @classmethod
    def now(cls):
        return NOW


@pytest.fixture(scope="module")
def render(build):
    """Gives our result and transformers', which is None where it fails."""
    process = subprocess.Popen(
        [build / "tests/drive_render"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )

    def ours(**case):
        process.stdin.write(json.dumps(case | {"now": int(NOW.timestamp())}).encode() + b"\n")
        process.stdin.flush()
        return json.loads(process.stdout.readline())

    def both(template, messages=(), tools=None, prompt=False, compare=True, **constants):
        constants |= TOKENS
        case = {"tools": tools, "add_generation_prompt": prompt}
        result = ours(template=template, messages=messages, constants=constants, **case)
        if not compare:
            return result
        try:
            texts, _ = chat_template_utils.render_jinja_template(
                [list(messages)], chat_template=template, **case, **constants
            )
        except Exception:  # a template can raise anything
            return result, None
        return result, texts[0]

    with pytest.MonkeyPatch.context() as patch, process:
        patch.setattr(chat_template_utils, "datetime", Clock)
        yield both
    assert process.returncode == 0


def test_there_are_many_real_templates():
    assert len(set(chats.TEMPLATES.values())) >= 30


@pytest.mark.parametrize("name", chats.TEMPLATES)
def test_real_template(render, name):
    rendered = 0
    for title, conversation in chats.CONVERSATIONS.items():
        for prompt in (False, True):
            ours, expected = render(chats.TEMPLATES[name], prompt=prompt, **conversation)
            assert ours.get("text") == expected, (title, ours.get("error"))
            rendered += expected is not None
    assert rendered >= 2


DATA = {
    "s": " Hé,llo  wörld\n",
    "n": [3, 1, 2],
    "d": {"b": 1, "A": [1.5, None, True], "items": "it's"},
    "people": [{"name": "bo", "age": 3}, {"name": "Al", "age": 3, "pet": {"kind": "cat"}}],
}
EXPRESSIONS = r"""
1 + 2 * 3 - 4 ~ '' if false else 2 ** 3 ** 2, 7 // -2, -7 % 3, 7 / 2, 7.5 // 2, -7.5 % 2, 2 ** -1
1e16, 1e15, 1.0e-4, 1e-5, 0.1 + 0.2, 12345678901234568.0, -0.0, 1e22, 100.0, true + 1, -n[0]|abs
1 < 2 <= 2 != 3, 1 == 1.0, 'a' < 'B', [1, 2] < [1, 3], 2 not in n, 'b' in d, x == y, 1 in x
0 or '' or 'c', 1 and none, not x, (1 if x), 'a' 'b' ~ 1 ~ none ~ x, [1] + n, 'ab' * 2, 2 * n
s[1], s[-2], s[2:5], s[::-1], s[1:-1:3], s[9:2], s[99], n[1:], n[::-2], n[-9:9], n.0, (1,), ()
d, d.b, d['items'], d.nothing, d.items is callable, none.x is defined, d.get('z'), d.get('z', 2)
{'a': 1, 2: 3, 'a': 4}, dict(d, b=2), dict([('a', 1)]), d.keys()|list, d.values()|list, d.copy()
['a\'b', "a\"'", '\x07\u00a0\u200b\U0001F642\101\q\\', s]
s.strip(), s.lstrip(' H'), s.rstrip('\nd'), s.split(), s.split(' '), s.split(none, 1), ''.split()
s.rsplit(' ', 1), s.rsplit(maxsplit=1), 'aaa'.rsplit('aa'), s.partition(','), s.rpartition('?')
'a\r\nb\x0bc\n\n'.splitlines(), 'a\r\nb'.splitlines(true), s.count('l'), s.count(''), '-'.join('ab')
s.startswith(('x', ' H')), s.endswith('d'), s.removeprefix(' H'), s.removesuffix('x'), n.index(1)
s.find('w'), s.find('l', 6), s.rfind('l'), s.find('?'), s.index('é'), n.count(2)
s.replace('l', 'LL', 2), s.replace('', '|'), s|replace('o', 0), s|replace('l', '', count=1)
s.upper(), s.lower(), s.title(), 'éCOLE ß'.capitalize(), 'ß'|upper, "o'neil a-b"|title, 3|lower
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), s.isspace()
'a1'.islower(), s is upper
'%s=%d%%' % ('a', 2), '%s' % n, '%s!'|format(1), '{} {x} {{}}'.format(1, x=2)
'{1}{0}'.format(1, 2), 'a'.isupper()
d|tojson, d|tojson(indent=2), d|tojson(sort_keys=true, separators=(',', ':'))
{1: [], none: {}}|tojson, {'a': 1}|tojson(indent=1, separators=[';', '='])
'é🙂\x7f\x01"'|tojson(true), '<é\x7f>'|tojson, [[], [1]]|tojson(indent=0), n|tojson(indent='\t')
'<' + s|safe + '&', '<' ~ s|safe, '"<\''|e, s|trim, 5|trim, x|trim, x|length, s|count, none|string
'a\n\nb\n'|indent, 'a\n\nb'|indent(2, true), 'a\n\nb'|indent('> ', blank=true)
''|indent(first=true), 'a\n'|indent
' 12 '|int, '1.9'|int, 'x'|int(7), -2.7|int, none|int, '1e3'|float, 'x'|float, 2|float, true|int
x|default('a'), none|default('a'), ''|d('a', true), n|first, n|last, []|first, s|list, d|list
n|sort, n|sort(reverse=true), people|sort(attribute='name'), people|sort(true, attribute='age')
d|dictsort, d|dictsort(true, reverse=true), {'a': 2, 'b': 1}|dictsort(by='value'), d|items|list
n|min, n|max, people|max(attribute='age'), n|sum, people|sum('age', 1), ['a', 'A', 'b']|unique|list
n|join, n|join(', '), people|join('/', 'name'), n|reverse|list, s|reverse, range(5, 0, -2)|list
people|map(attribute='pet.kind', default='-')|list, n|map('string')|map('replace', '1', 'x')|join
n|select('odd')|list, n|reject('>', 1)|list, [0, 1]|select|list, none|select|list, not []|select
people|selectattr('pet')|list, people|rejectattr('name', 'in', ['bo'])|list, range(3)|length
x is iterable, x is sequence, d is sequence, d.items() is sequence, none is iterable, 1 is mapping
true is number, true is integer, 1 is true, 1.0 is float, 6 is divisibleby 3, 2 is even, 1 is eq(1)
false is sameas false, 0 is sameas false, none is not none, 1 is in n, s is string and 1 is odd
dict(a=1, **{'b': 2}), range(*[1, 3])|list, '{} {k}'.format(*n, **{'k': 0}), n|join(**{'d': '-'})
strftime_now('%d %b %Y, %A %-d %H:%M'), strftime_now is defined, tools, documents, bos_token
""".strip().split("\n")
STATEMENTS = [
    "a\n  {% raw %}\n {{ b }}{% if\n  {% endraw %}\nc {%- raw -%} d {%- endraw -%} e",
    "a\n  {% if true %}\n  b\n  {% endif %}\n c\n\n",
    "a  {% if true %}  \nb {% endif %}\r\n\r\n  {{ 1 }}\n\t{# note #}\nc\r",
    " \n {%- if true -%} \u3000\n a \n {{- 1 -}} \n {#- -#} b\n  {%+ endif +%}\nc",
    "  {% if true %}\n  {% if true %}{{ '}}' }}{{ {1: {2: 3}} }}  {% endif %}{% endif %}{ {",
    "{% if 0 %}a{% elif 0 %}b{% else %}{% if 1 %}c{% endif %}d{% endif %}",
    "{% set v = 0 %}{% for i in n %}{{ v }}{% set v = v + i %}{{ v }}{% endfor %}{{ v }}{{ i }}",
    "{% for i in n if i > 1 %}{{ loop.index, loop.revindex, loop.length, loop.last }}{% endfor %}",
    "{% for i in n %}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{% for k, (a, b) in {'x': n[:2]}.items() %}{{ k, a, b }}{% endfor %}",
    "{% for i in x %}a{% else %}b{% endfor %}{% for i in n %}{% break %}{% else %}c{% endfor %}",
    "{% for i in n %}{% if i == 3 %}{% continue %}{% endif %}{{ i }}{% break %}{% endfor %}",
    "{% set o = namespace(a=1) %}{% for i in n %}{% set o.a = o.a * i %}{% set o.b = i %}"
    "{% endfor %}{{ o.a, o['b'], o.c }}",
    "{% set a, b = 1, 2 %}{% set t | upper | trim %} x{{ a }}{% set b = 3 %}{% endset %}{{ t, b }}",
    "{% filter upper %}a{{ s }}{% endfilter %}",
    "{% generation %}{% set g = 1 %}b{% endgeneration %}{{ g }}",
    "{% macro m(a, b=a + 1, c=none) %}{{ a, b, c, i, late }}{% endmacro %}{% set late = 1 %}"
    "{% for i in n %}{{ m(i) ~ m(1, c=2)|length }}{% endfor %}",
    "{% macro f(k) %}{% macro g() %}{{ k }}{% endmacro %}{{ g() }}{{ f(k - 1) if k }}{% endmacro %}"
    "{{ f(20) }}",
    "{% if false %}{{ s|no_such_filter }}{% endif %}",
]


@pytest.mark.parametrize("template", ["{{ " + e + " }}" for e in EXPRESSIONS] + STATEMENTS)
def test_language(render, template):
    ours, expected = render(template, **DATA)
    assert ours == {"text": expected}


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers(-(2**62), 2**62)
        | st.floats()
        | st.text(st.characters(max_codepoint=0x36F) | st.sampled_from("'\"\\\u2028\ue000🙂")),
        lambda inner: st.lists(inner) | st.dictionaries(st.text("ab'\"\né"), inner),
        max_leaves=8,
    )
)
def test_values_print_as_in_python(render, data):
    ours, expected = render("{{ [v] }}{{ v|tojson }}{{ v|tojson(true, 1, none, true) }}", v=data)
    assert ours == {"text": expected}


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from([" ", "\t", "\n", "\r\n", "a", "{{ 1 }}", "{{- 1 -}}"])
        | st.builds(
            str.format,
            st.sampled_from(["{{%{} set v = 1 {}%}}", "{{#{} note {}#}}"]),
            *[st.sampled_from(["", "-", "+"])] * 2,
        )
    )
)
def test_white_space_around_tags(render, pieces):
    ours, expected = render("".join(pieces))
    assert ours == {"text": expected}


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("\n{{ raise_exception('Roles must alternate') }}", "line 2: Roles must alternate"),
        ("{{ x.y }}", "'x' is undefined"),
        ("{{ 'a' + 1 }}", "cannot add a string and an integer"),
        ("{{ 1 // 0 }}", "division by zero"),
        ("{{ n.append(1) }}", "'append'"),
        ("{{ s.__class__.__mro__ }}", "'__class__' is undefined"),
        ("{% set d.b = 1 %}", "only a namespace"),
        ("{% if 1 %}", "expected endif"),
        ("{% endfor %}", "'endfor' closes nothing"),
        ("{{ 'a }}", "not closed"),
        ("{% break %}", "not directly inside a loop"),
        ("{% include 'other' %}", "the tag 'include' is not supported"),
        ("{{ range(100001) }}", "more than 100000"),
    ],
)
def test_what_fails_in_transformers_fails_here(render, template, message):
    ours, expected = render(template, **DATA)
    assert expected is None
    assert message in ours["error"]


def doubling(start, double):
    return (
        f"{{% set o = namespace(v={start}) %}}{{% for i in range(60) %}}"
        f"{{% set o.v = {double} %}}{{% endfor %}}"
    )


LIMITS = {
    "filter": ("{{ s|wordwrap }}", "the filter 'wordwrap' is not supported"),
    "option": ("{{ s|int(base=2) }}", "'int' is not supported with these arguments"),
    "test": ("{{ s is escaped }}", "the test 'escaped' is not supported"),
    "method": ("{{ s.zfill(3) }}", "the string method 'zfill' is not supported"),
    "function": ("{{ lipsum() }}", "the function 'lipsum' is not supported"),
    "big number": ("{{ 2 ** 64 }}", "beyond 64 bits"),
    "long source": ("a" * 300_000, "longer than 256 KiB"),
    "brackets": ("{{" + "(" * 5000 + "1" + ")" * 5000 + "}}", "too deeply"),
    "operands": ("{{" + "1+1~1*1**[" * 2000 + "}}", "too deeply"),
    "blocks": ("{% if 1 %}" * 5000, "too deeply"),
    "chain": ("{{ 1" + "|abs" * 5000 + "}}", "too deeply"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "too deeply"),
    "loops": (
        "{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}",
        "too much work",
    ),
    "repeat": ("{{ 'a' * 10 ** 12 }}", "too much work"),
    "text": (doubling("'a'", "o.v ~ o.v"), "memory"),
    "tree": (doubling("[]", "[o.v, o.v]") + "{{ o.v == o.v }}", "too much work"),
    "deep value": (doubling("[]", "[[[[[o.v]]]]]") + "{{ o.v|tojson }}", "too deeply"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_limits(render, name):
    template, message = LIMITS[name]
    assert message in render(template, compare=False, **DATA)["error"]
