"""What a release has made public stays. Run as a script, this adds what is new to the record."""

import inspect
import pathlib
import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import pliant
from pliant._binding.c import ffi, lib

ROOT = pathlib.Path(__file__).parents[2]
RECORD = ROOT / "tests/data/interface.txt"
COMMAND = shutil.which("pliant", path=f"{pathlib.Path(sys.executable).parent}:{ROOT / 'build'}")
MADE_BY_PLIANT = pliant.Array, pliant.Jit, pliant.Step, pliant.lm.Model, pliant.lm.Generator
MADE_BY_PLIANT += (pliant.lm.Trainer,)


def c_lines():
    for name in dir(lib):
        value = getattr(lib, name)
        if name != "PLI_VERSION_NUMBER":
            yield f"c {name} {value if isinstance(value, int) else ffi.typeof(value).cname}"
    types, opaque, _ = ffi.list_types()  # only an opaque struct has a tag
    for name in types:
        yield f"c type {name}"
        pointer = ffi.typeof(f"{name} *")
        if pointer.kind == "pointer" and pointer.item.kind == "struct" and name not in opaque:
            fields = pointer.item.fields
            yield f"c sizeof {name} {ffi.sizeof(name)}"
            yield from (f"c field {name} {key} {x.offset} {x.type.cname}" for key, x in fields)


def parameter_lines(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        default = parameter.default
        is_plain = isinstance(default, int | float | str | tuple | None)
        text = "" if default is parameter.empty else f"={default!r}" if is_plain else "=..."
        where = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else place
        yield f"python {name}({where}: {parameter.name}{text})"


def member_lines(name, kind):
    ours = [base for base in kind.__mro__ if base is kind or base.__module__.startswith("pliant")]
    for key in [
        *(key for base in ours for key in vars(base)),
        *getattr(kind, "__annotations__", ()),
    ]:
        if key.startswith("_") or (kind is pliant.Array and not hasattr(np.ndarray, key)):
            continue
        yield f"python {name}.{key}"
        if inspect.isroutine(member := getattr(kind, key, None)):
            yield from parameter_lines(f"{name}.{key}", member)
    if inspect.isfunction(kind.__init__) and kind not in MADE_BY_PLIANT:
        yield from parameter_lines(name, kind)


def python_lines(module=pliant):
    for key in module.__all__:
        name, value = f"{module.__name__}.{key}", getattr(module, key)
        yield f"python {name}"
        if inspect.ismodule(value):
            yield from python_lines(value)
        elif inspect.isclass(value):
            yield from member_lines(name, value)
        elif inspect.isfunction(value):
            yield from parameter_lines(name, value)


def output_of(*words):
    return subprocess.run([COMMAND, *words], capture_output=True, text=True, check=True).stdout


def command_lines():
    for command in re.findall(r"^  (\w+)", output_of("--help"), re.MULTILINE):
        options = re.findall(r"^  (--\S+) (\S*)", output_of(command, "--help"), re.MULTILINE)
        for option, value in options:
            choices = [word for word in value.split("|") if word.isalnum() and word.islower()]
            yield f"command {command} {option}{' VALUE' * bool(value)}"
            yield from (f"command {command} {option} {word}" for word in choices)


def present_lines():
    """The package binds the fronts' own headers too, which promise nothing."""
    headers = " ".join(path.read_text() for path in (ROOT / "include").glob("*.h"))
    public = set(re.findall(r"\w+", headers))
    in_c = (x for x in c_lines() if re.search(r"pli_\w+", x, re.IGNORECASE)[0] in public)
    return {*in_c, *python_lines(), *command_lines()}


def faults(released, present):
    """Released lines that are gone, and new fields that an older caller would not have set."""
    sizes = {x.split()[2]: int(x.split()[3]) for x in sorted(released) if x.startswith("c sizeof")}
    found = [x for x in released - present if not x.startswith("c sizeof")]
    for line in present - released:
        if line.startswith("c field"):
            _, _, struct, _, offset, *_ = line.split()
            can_grow = f"c field {struct} size 0 size_t" in released or struct in OWNED
            if struct in sizes and (int(offset) < sizes[struct] or not can_grow):
                found.append(line)
    return sorted(found)


# Pliant makes these itself, and hands out a pointer to one at a time.
OWNED = {"pli_cache_entry", "pli_record", "pli_generation", "pli_scores"}
OWNED |= {"pli_request_update", "pli_train_progress"}


def released_lines():
    return set(RECORD.read_text().splitlines())


def test_nothing_released_has_changed():
    assert faults(released_lines(), present_lines()) == []


@pytest.mark.parametrize(
    ("line", "is_allowed"),
    [
        ("c field pli_runner_options more 12 int", False),  # in the padding
        ("c field pli_runner_options more 16 int", True),
        ("c field pli_tensor more 32 int", False),  # passed in arrays
        ("c field pli_scores more 24 int", True),
    ],
)
def test_where_a_field_may_be_added(line, is_allowed):
    released = released_lines()
    assert faults(released, released | {line}) == ([] if is_allowed else [line])
    assert faults(released | {line}, released) == [line]


def test_every_part_has_the_same_version():
    assert output_of("--version") == f"pliant {pliant.__version__}\n"
    assert f"project(pliant VERSION {pliant.__version__} " in (ROOT / "CMakeLists.txt").read_text()


def test_an_exception_goes_by_its_public_name():
    assert b"_errors" not in pickle.dumps(pliant.ArgumentError("x"))


def test_the_spelling_of_pytorch_is_not_taken_for_true():
    with pytest.raises(TypeError, match="True or False"):
        pliant.nn.gelu(1.0, approximate="none")


if __name__ == "__main__":
    if broken := faults(released_lines(), present_lines()):
        sys.exit("\n".join(["These break an earlier release:", *broken]))
    RECORD.write_text("".join(f"{line}\n" for line in sorted(present_lines())))
