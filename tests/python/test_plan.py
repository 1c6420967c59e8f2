import json
import re
import subprocess
from collections import OrderedDict

import pytest
import torch
from support import CPU, EXAMPLES, GPU, command, command_json, save
from torch import nn
from torch.export.pt2_archive._package import package_pt2

import pumice

DIGITS = EXAMPLES / "digits.pt2"
HOPPER = {"target": "nvidia-hopper"}


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        x.cos()
        with torch.no_grad():
            y = self.linear(x.view(4, 8)) * self.linear.bias.exp()
        return torch.special.airy_ai(y.relu()).sigmoid()


@pytest.fixture(scope="module")
def mixed():
    return save(Mixed(), (torch.randn(32),))


def test_every_op_has_its_unit_even_when_one_is_unsupported(mixed):
    done = command("plan", mixed, "--json", status=2, **HOPPER, operator_blocklist=["aten.relu"])
    assert "aten.special_airy_ai.default" in done.stderr
    plan = json.loads(done.stdout)
    ops = {op["op"].split(".")[1]: op for op in plan["ops"]}
    assert {name: op["unit"] for name, op in ops.items()} == {
        **dict.fromkeys(["cos", "view", "exp", "wrap_with_set_grad_enabled"], "folded"),
        **dict.fromkeys(["linear", "mul", "sigmoid"], "gpu"),
        "relu": "cpu",
        "special_airy_ai": "unsupported",
    }
    assert [plan["summary"][unit] for unit in ("gpu", "cpu", "folded", "unsupported")] == [
        3,
        1,
        4,
        1,
    ]
    for name, word in [("cos", "not used"), ("view", "view"), ("exp", "constant")]:
        assert word in ops[name]["reason"]
    linear = ops["linear"]
    assert (linear["module_path"], linear["module_type"]) == (
        "linear",
        "torch.nn.modules.linear.Linear",
    )
    assert re.fullmatch(r"test_plan.py:\d+", linear["source"])
    assert linear["kernels"] == ops["mul"]["kernels"] == [0]
    assert (linear["flops"], linear["bytes"]) == (2 * 4 * 8 * 8 + 4 * 8, 4 * (32 + 64 + 8 + 32))


def test_text(mixed):
    plan = pumice.plan(mixed, **HOPPER, operator_blocklist=["aten.relu"])
    assert len(str(plan).splitlines()) < 24
    assert re.search(r"gpu +3 +33.3%", str(plan))
    fallbacks = plan.text(show_fallbacks=True)
    assert re.search(
        r'On the CPU: matches "aten.relu" in operator_blocklist\n +1 +aten.relu', fallbacks
    )
    assert "To change it: remove that entry" in fallbacks
    assert re.search(
        r"linear .*float32\[4, 8\].* gpu +cpu .*#0 matmul.*fused with mul", plan.text(show_ops=True)
    )


def test_a_loaded_model_gives_the_same_plan():
    for options in (GPU, CPU):
        assert pumice.load(DIGITS, **options).plan().to_dict() == command_json(
            "plan", DIGITS, **options
        )


def test_every_model_in_an_archive(tmp_path):
    x = torch.randn(2, 4)
    programs = {
        name: torch.export.export(layer, (x,))
        for name, layer in [("a", nn.Tanh()), ("b", nn.Linear(4, 3))]
    }
    package_pt2(str(tmp_path / "both.pt2"), exported_programs=programs)
    plan = command_json("plan", tmp_path / "both.pt2", **HOPPER)
    assert [(op["model"], op["kernels"]) for op in plan["ops"]] == [("a", [0]), ("b", [1])]
    assert plan["summary"]["dispatches"] == len(plan["models"]) == 2
    with pytest.raises(pumice.Error, match="holds the models a, b"):
        pumice.load(tmp_path / "both.pt2", **CPU)
    assert pumice.load(tmp_path / "both.pt2", method="b", **CPU)(x).shape == (2, 3)


def in_browser(page, script, folder):
    """Opens the page, runs `script` in it, and gives what that returns."""
    report = f"document.documentElement.textContent = JSON.stringify((() => {{{script}}})())"
    (folder / "probe.html").write_text(f"{page}<script>{report}</script>")
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--dump-dom",
    ]
    browser = [
        "chromium",
        *flags,
        f"--user-data-dir={folder}/profile",
        (folder / "probe.html").as_uri(),
    ]
    dom = subprocess.run(browser, capture_output=True, text=True, timeout=120, check=True).stdout
    text = re.search(r"<html[^>]*>(.*)</html>", dom, re.S)[1]
    return json.loads(text.replace("&lt;", "<").replace("&gt;", ">"))


def test_a_damaged_plan_is_refused():
    plan = pumice.plan(DIGITS, **HOPPER).to_dict()
    for damage, message in [
        ({"summary": {}}, "summary.gpu is missing"),
        ({"kernels": []}, "there is no kernel 0"),
        ({"ops": [plan["ops"][0] | {"unit": "npu"}]}, r"ops\[0\].unit must be one of gpu, cpu"),
    ]:
        with pytest.raises(pumice.Error, match=message):
            pumice.Plan(json.dumps(plan | damage)).text(show_ops=True)
    with pytest.raises(pumice.Error, match="cannot be read as a plan"):
        pumice.Plan("{").html()


def test_the_page_shows_names_as_text(tmp_path):
    name = "</script><b>a,b;c"
    path = save(
        nn.Sequential(OrderedDict([(name, nn.Linear(4, 4)), ("last", nn.Tanh())])),
        (torch.randn(3, 4),),
    )
    command("plan", path, "--html", tmp_path / "plan.html", **HOPPER, nn_module_blocklist=["Tanh"])
    script = """
        const texts = query => [...document.querySelectorAll(query)].map(node => node.textContent);
        return [texts("#tree button"), texts("#rows td:nth-child(4)"), texts("#timeline div"),
                texts("b").length - texts("#summary b").length];
    """
    tree, modules, timeline, injected = in_browser(
        (tmp_path / "plan.html").read_text(), script, tmp_path
    )
    assert (tree, modules, injected) == (["model", name, "last"], [name, "last"], 0)
    assert timeline == ["↑ 48 B", "GPU, 1 dispatch", "↓ 48 B", "CPU, 1 op"]


def test_the_page_searches_sorts_and_zooms_5000_ops(tmp_path):
    document = pumice.plan(DIGITS, **HOPPER).to_dict()
    first = document["ops"][0]
    document["ops"] = [
        first | {"name": f"op{i}", "module_path": f"stage{i // 500}.layer{i}", "flops": 1000 + i}
        for i in range(5000)
    ]
    script = """
        const get = query => document.querySelector(query), seen = [];
        const text = query => get(query).textContent;
        const look = () => seen.push([text("#count"), text("#rows td:nth-child(2)")]);
        seen.push(document.querySelectorAll("*").length);
        get("th:nth-child(9)").click(); look();
        get("#search").value = "LAYER123"; get("#search").oninput(); look();
        get("#tree button:nth-child(2)").click(); look();
        return seen;
    """
    elements, *steps = in_browser(pumice.Plan(json.dumps(document)).html(), script, tmp_path)
    assert elements < 3000
    assert steps == [
        ["5000 of 5000 ops", "op4999"],
        ["11 of 5000 ops", "op1239"],
        ["1 of 5000 ops, under stage0", "op123"],
    ]
