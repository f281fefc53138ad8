import json

import pytest
import torch

import disttune
from tests.integrations.tunable.model import Model, batch, launches
from tests.tuner.scripted import run_python

ROWS = {"x": {0: torch.export.Dim("rows", min=2, max=64)}}

SERVE = """
import json, torch._inductor.config
torch._inductor.config.cpp.vec_isa_ok = False
package, device, saved = sys.argv[1:]
from tests.integrations.tunable.model import batch, launches
model = torch._inductor.aoti_load_package(package)
for rows, expected in torch.load(saved).items():
    actual, ran = launches(device, model, batch(rows, device))
    torch.testing.assert_close(tuple(actual), expected, rtol=1e-4, atol=1e-4)
    print(json.dumps(sorted(ran.items())))
assert AutoTuner.get().stats["disttune::linear"].hits == 2
"""


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_tuned_later_and_has_gradients(scripted, compiler, tmp_path, strict):
    module = Model("cpu")
    with disttune.autotune(strict=True):
        program, ran = launches(
            "cpu", lambda: torch.export.export(module, (batch(7, "cpu"),), dynamic_shapes=ROWS, strict=strict)
        )
    assert not ran
    assert not disttune.AutoTuner.get().stats.by_op
    torch.export.save(program, tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()

    with torch.no_grad(), disttune.autotune():
        exported(batch(7, "cpu"))
    for rows in (3, 6):
        x = batch(rows, "cpu").requires_grad_()
        (actual, ran), (expected, eager_ran) = launches("cpu", exported, x), launches("cpu", module, x)
        torch.testing.assert_close(actual, expected)
        assert ran == eager_ran
        assert ("project", "plain") not in ran
        torch.testing.assert_close(*(torch.autograd.grad(y[0].sum() + y[1].sum(), x) for y in (actual, expected)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_package_runs_the_cached_picks_in_a_fresh_process(request, compiler, tmp_path, path, device):
    request.getfixturevalue("scripted" if device == "cpu" else "fresh_tuner")
    module = Model(device)
    with torch.no_grad():
        program = torch.export.export(module, (batch(7, device),), dynamic_shapes=ROWS)
        package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
        with disttune.autotune(cache_path=path):
            module(batch(7, device))
        eager = {rows: launches(device, module, batch(rows, device)) for rows in (3, 6)}
    torch.save({rows: outputs for rows, (outputs, _) in eager.items()}, tmp_path / "expected.pt")

    served = run_python(SERVE, package, device, tmp_path / "expected.pt", DISTTUNE_CACHE=str(path))
    assert served.returncode == 0, served.stderr
    assert served.stdout.splitlines() == [json.dumps(sorted(ran.items())) for _, ran in eager.values()]
    assert "plain" not in served.stdout
