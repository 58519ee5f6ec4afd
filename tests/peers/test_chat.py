"""Chat templates beside Jinja2, as transformers sets it up."""

import json
import subprocess
from pathlib import Path

import pytest
import trl
from conftest import PROGRAM
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": 'The "weather" <now> in a café',
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where", "enum": ["a", "b"]},
                "days": {"type": "integer", "description": "How long", "default": 1.5},
            },
            "required": ["city"],
        },
    },
}
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Zürich", "days": 2, "wet": None}},
}


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


TALK = turns(
    ("user", " Hi {{ x }} é\n"),
    ("assistant", "<think>\nhm\n</think>\n\nHello 😀"),
    ("user", "And?"),
    ("assistant", "Bye"),
)
CHATS = [
    {"messages": TALK[:1]},
    {"messages": TALK},
    {"messages": [*turns(("system", "Be brief.")), *TALK[:3]]},
    {
        "tools": [TOOL],
        "messages": [
            TALK[0],
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": "Sun"},
            TALK[3],
        ],
    },
]

SNIPPETS = [
    "  {% if true %}\n a\n  {%+ endif +%}\n b {#- c -#} d\n {# e #}\nf\r\n {{- ' g ' -}} \n h\n\n",
    "{{ 7 // -2 }} {{ -7 % 3 }} {{ 2 ** 10 }} {{ 1 / 4 }} {{ 7.5 // 2 }} {{ -1 | abs }}"
    " {{ 1 + 2 * 3 }}",
    "{{ [1e16, 1e-5, 100.0, 0.1, -0.0, 123456789.125, true, none, (1,), (), {'a': {1: 2}}] }}",
    r"""{{ ["it's", 'a"b\'', '\x00\u00e9\u00a0\t\101\q', 'a' 'b'] }}""",
    "{{ 'héllo'[1] ~ 'héllo'[::-1] ~ 'abc'[-9:2] ~ [1, 2, 3][1:] ~ [1, 2, 3][2::-2] ~ [5].0 }}",
    "{{ 1 < 2 < 2 }} {{ 'a' not in 'bcd' }} {{ not 1 in [1.0] }} {{ 0 or 'x' }} {{ 1 if false }}.",
    "{{ x }}{{ x is defined }}{{ x | length }}{{ x | default('d') }}{{ '' | d('e', true) }}"
    "{{ none.a }}",
    "{% set a = 1 %}{% for i in 'xy' %}{{ a }}{% set a = 2 %}{{ a }}{% endfor %}{{ a }}",
    "{% set n = namespace(a=0) %}{% for i in range(1, 9, 3) %}{% set n.a = n.a + i %}"
    "{% endfor %}{{ n.a }}",
    "{% for k, v in {'b': 1, 'A': 2} | dictsort if v %}{{ k }}{{ loop.revindex }}"
    "{{ loop.nextitem }}{% endfor %}",
    "{% for i in range(5) %}{% if i is odd %}{% continue %}{% elif i > 2 %}{% break %}"
    "{% endif %}{{ i }}"
    "{% else %}no{% endfor %}{% for i in [] %}{% else %}empty{% endfor %}",
    "{% macro f(n, s='.') %}{{ f(n - 1, s=s) ~ s if n }}{% endmacro %}{{ f(3) }}"
    "{{ f(2, '-') | length }}",
    "{% set a | upper %} straße {% endset %}{{ a | trim }}{% filter capitalize %}aB{% endfilter %}",
    "{{ ' a  b '.split() }}{{ 'a,b,'.split(',') }}{{ ' a b c '.split(none, 1) }}"
    "{{ 'éaé'.strip('é') }}",
    "{{ 'aXbX'.replace('X', '', 1) }}{{ 'ab'.startswith(('x', 'a')) }}{{ '-'.join('ab') }}"
    "{{ 'a bC'.title() }}",
    "{{ {'é😀': [1, {}], 'a': []} | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}"
    "{{ '\\b<' | tojson }}",
    "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join('|') }}",
    "{{ [3, 1, 3] | unique | list }}{{ ['b', 'C'] | max }}"
    "{{ [2, 3, 1] | sort(reverse=true) | first }}",
    "{{ '12' | int + '1.9' | int }}{{ 'x' | int }}{{ 2 | float }}{{ 'a' * 3 }}"
    "{{ strftime_now('%Y') }}",
    "{{ 1 if [] | select }}{{ messages[0].items is defined }}{{ messages[0].get('x') }}"
    "{{ tools is none }}",
    "{{ dict({'a': 1}, **{'b': 2}) }}{{ range(*[1, 3]) | list }}"
    "{{ [2, 1] | sort(**{'reverse': 1}) }}"
    "{% macro f(a, b=2) %}{{ a }}{{ b }}{{ varargs }}{{ kwargs }}{% endmacro %}"
    "{{ f(*'xyz', c=1) }}{{ f(**{'b': 1, 'a': 0}) }}",
    "{% macro box(n) %}[{{ caller(n + 1) }}]{% endmacro %}{% set a = 'a' %}"
    "{% call(m) box(1) %}{{ a }}{{ m }}{% endcall %}{% with a = 1, b = a %}{{ a }}{{ b }}"
    "{% endwith %}{{ a }}",
    "a\n  {% raw %}\n{{ x }} {% if %}\n  {% endraw %}\nb {%- raw -%} {# c #} {%- endraw -%} d",
    "{{ '%s: %d%% %r %.2f %03d' % ('a', 2, 'b', 2.675, 7) }}{{ '%(a)s' % {'a': [1]} }}"
    "{{ '%s' % [1] }}"
    "{{ '%s-%s' | format(1, none) }}{{ '{} {{{x}}} {:.1f}'.format('a', 0.25, x=2) }}"
    "{{ '{1}{0}'.format(1, 2) }}",
    "{{ 'a\n\nb\r\nc\n' | indent(2) }}|{{ 'a\n\nb' | indent('-', true, true) }}"
    '|{{ "it\'s a-b (cD" | title }}',
    "{{ '<a>' + ('<b>' | safe | trim) + '\"&' }}{{ '<' ~ ('>' | safe) }}{{ \"<'\" | e | e }}"
    "{{ ({'a': 1} | tojson | safe) + '\n<' }}",
    "{{ 'éa,b,c'.rsplit(',', 1) }}{{ ' a b c '.rsplit(none, 1) }}{{ 'éabab'.find('b') }}"
    "{{ 'éabab'.rfind('ab') }}"
    "{{ 'a'.find('x') }}{{ 'a=b=c'.partition('=') }}{{ 'a=b=c'.rpartition('=') }}"
    "{{ 'a'.partition('=') }}"
    "{{ 'a'.rpartition('=') }}{{ 'aaa'.count('aa') }}{{ 'a\r\nb\n\nc\tx\n'.splitlines() }}",
    "{{ 'abc'.removeprefix('a').removesuffix('c').removesuffix('x') }}{{ '12'.isdigit() }}"
    "{{ ''.isspace() }}"
    "{{ 'é'.isalpha() }}{{ [1, 2, 1].count(1) }}{{ [1, 2].index(2) }}",
    "{% set j = joiner('|') %}{% for i in range(3) %}{{ j() }}{{ loop.cycle('a', 'b') }}"
    "{% endfor %}"
    "{{ [1, 2.5] | sum }}{{ 2.5 | round }}{{ 2.675 | round(2) }}{{ 2.11 | round(1, 'ceil') }}"
    "{{ 3 | round }}",
]


@pytest.fixture
def compare(tmp_path):
    """Renders chats both ways through a tokenizer of bytes, and counts those that Jinja2 takes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    tokenizer.add_tokens([*SPECIAL.values()])  # as the settings do

    def run(records):
        return subprocess.run(
            [PROGRAM, "tokenize", tmp_path, "--chat", "--json", "--data", "-"],
            input="\n".join(map(json.dumps, records)),
            text=True,
            capture_output=True,
            check=False,
        )

    def check(template, chats):
        settings = SPECIAL | {"chat_template": template}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        taken, wanted = [], []
        for chat in chats:
            prompted = "text" in chat
            try:
                (text,), _ = render_jinja_template(
                    [turns(("user", chat["text"])) if prompted else chat["messages"]],
                    tools=chat.get("tools"),
                    chat_template=template,
                    add_generation_prompt=prompted,
                    **SPECIAL,
                )
            except Exception:  # a template may fail in any way that Python can
                assert run([chat]).returncode == 1
                continue
            taken.append(chat)
            wanted.append(text)
        done = run(taken)
        assert done.returncode == 0, done.stderr
        lines = done.stdout.splitlines()[:-1]
        assert [tokenizer.decode(json.loads(line)["ids"]) for line in lines] == wanted
        return len(taken)

    return check


@pytest.mark.parametrize("snippet", SNIPPETS)
def test_the_language(compare, snippet):
    assert compare(snippet, [CHATS[1]]) == 1


PUBLISHED = sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))


@pytest.mark.parametrize(
    "family", ["smollm2", "llama3", "mistral", "qwen2", "qwen3", "phi", "gemma3", "deepseekv4"]
)
def test_published_templates(compare, family):
    """TRL ships the templates of many models."""
    templates = [path.read_text("utf-8") for path in PUBLISHED if path.name.startswith(family)]
    assert sum(compare(text, [*CHATS, {"text": "Hi"}]) for text in templates) >= 3
