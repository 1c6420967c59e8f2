import shlex

import numpy as np
import pytest
import torch
from support import EXAMPLES, FP16, GPU, MIXED, command, command_json, randomize, save
from torch import nn

DIGITS, DIGIT = EXAMPLES / "digits.pt2", EXAMPLES / "digit.npy"


@pytest.fixture(scope="module")
def cancelling():
    """Twelve layers, of which the eighth takes differences that half precision cannot hold."""
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.LayerNorm(16)) for _ in range(12)]
    module = randomize(nn.Sequential(*blocks))
    for block in module:
        # Near the identity, since a dozen wholly random layers amplify rounding beyond tolerance.
        block[0].weight.data = torch.eye(16) + 0.1 * block[0].weight.data
    module[6][2].bias.data += 200
    module[6].append(nn.ReLU())  # or the offset would be folded into the next layer's bias
    module[7][0].weight.data -= module[7][0].weight.data.mean(1, keepdim=True)
    return save(module, (torch.randn(8, 16),))


def test_it_names_the_layer_that_goes_wrong_and_its_advice_works(cancelling):
    assert command_json("check", cancelling, **GPU)["first_mismatch"] is None
    report = command_json("check", cancelling, status=1, **FP16)
    first = report["first_mismatch"]
    assert [op["module_path"] for op in first["ops"]] == ["7.0", "7.1"]
    assert first["error"] > 0.01
    assert not report["outputs"][0]["passed"]

    done = command("check", cancelling, status=1, **FP16)
    assert "seeded random" in done.stderr
    assert "aten.linear.default" in done.stdout
    assert "--module-path-blocklist 7.0,7.1" in done.stdout
    command("check", cancelling, *shlex.split(first["option"]), **MIXED, precision="fp16")


def test_expected_files_and_repeats(tmp_path):
    expected = torch.export.load(DIGITS).module()(torch.from_numpy(np.load(DIGIT))).detach().numpy()
    np.save(tmp_path / "y.npy", expected)
    arguments = ("check", DIGITS, "-i", DIGIT, "--expected", tmp_path / "y.npy")
    report = command_json(*arguments, "--repeat", 3, **GPU)
    assert (report["passed"], report["repeats"], report["varying_runs"]) == (True, 3, 0)
    np.save(tmp_path / "y.npy", expected * 1.01)
    output = command_json(*arguments, status=1, **GPU)["outputs"][0]
    assert output["passed"]
    assert output["expected"]["error"] == pytest.approx(0.01 / 1.01, rel=1e-2)


def test_state_token_ids_and_mutated_inputs_do_not_confuse_it():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(7, 4)
            self.register_buffer("seen", torch.zeros(7, 4))

        def forward(self, ids, x):
            self.seen.index_put_((ids[:1],), self.table(ids).sum(0), accumulate=True)
            return self.seen.softmax(0) * x.add_(1)

    path = save(Stateful(), (torch.zeros(5, dtype=torch.int64), torch.randn(4)))
    report = command_json("check", path, "--repeat", 2, **GPU)
    assert (report["passed"], report["first_mismatch"]) == (True, None)
    listed = [[entry["name"] for entry in report[key]] for key in ("written_inputs", "states")]
    assert (report["calls"], listed) == (3, [["x"], ["b_seen"]])
