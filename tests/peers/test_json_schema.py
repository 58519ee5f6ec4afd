"""The example that plugs llguidance into a token mask, on a published model."""

import json
import pathlib
import runpy

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples/json_schema.py"


def test_every_sample_follows_the_schema(capsys):
    example = runpy.run_path(str(EXAMPLE))
    example["main"]()
    cities = [json.loads(line) for line in capsys.readouterr().out.split("\n")[:-1]]
    assert len(cities) == 4
    for city in cities:
        assert list(city) == example["CITY"]["required"]
        assert isinstance(city["name"], str) and len(city["name"]) <= 20
        assert city["continent"] in example["CITY"]["properties"]["continent"]["enum"]
        assert isinstance(city["population"], int) and 0 <= city["population"] <= 50_000_000
