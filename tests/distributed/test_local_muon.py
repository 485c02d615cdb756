"""Each worker orthogonalises its own update, tile by tile, before it is compressed."""

import pytest
import torch
from conformance import assert_matches_reference, train
from marks import needs_muon
from node_jobs import SETTINGS
from ranks import identical, snapshot
from recording import through_a_file
from toys import noise, take_steps

from lightning_demo.job.takeover import take_over
from lightning_demo.methods.demo.hidden import are_hidden
from lightning_demo.optim import DeMo
from lightning_demo.options import DeMoOptions
from lightning_demo.sync.engine import engine_of

LOSSLESS = {"topk": 4096, "value_bits": 32}


@pytest.mark.parametrize(("workers", "value_bits"), [(1, 1), (3, 32)])
def test_it_matches_the_equations(ranks, workers, value_bits):
    settings = {**SETTINGS, "update": "local_muon", "transform": "identity", "value_bits": value_bits}
    settings |= {"gain": 1.5, "eps": 0.3}
    histories = ranks(workers).run(train, settings)
    assert identical(*(history[-1] for history in histories))
    assert_matches_reference(histories[0][-1], settings, workers)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", "n_layer": 4},
        {"model_type": "llama", "num_hidden_layers": 4, "num_key_value_heads": 8, "tie_word_embeddings": False},
        {"model_type": "bert", "num_hidden_layers": 2},
    ],
    ids=lambda config: config["model_type"],
)
def test_it_finds_the_hidden_matrices_of_real_models(config):
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    names, shapes = zip(*((name, param.shape) for name, param in model.named_parameters()), strict=True)
    in_blocks = [
        len(shape) == 2 and name.count(".") > 2 and "embed" not in name
        for name, shape in zip(names, shapes, strict=True)
    ]
    assert are_hidden(shapes) == in_blocks


@pytest.mark.parametrize("size", [1e-25, 1, 1e15])
def test_what_gets_no_gradient_stays_and_the_rest_moves_alike_at_any_scale(size):
    params = [torch.zeros(32, 32, requires_grad=True) for _ in range(3)]
    optimizer = DeMo(params, lr=1, update="local_muon", **LOSSLESS)
    for rows in (32, 8):
        before = snapshot(params)[1]
        params[1].grad = size * noise(32, 32, seed=rows) * (torch.arange(32) < rows).unsqueeze(1)
        optimizer.step()
    change = params[1].detach() - before
    assert not change[8:].any()
    assert change[:8].square().mean().sqrt() == pytest.approx(1, rel=1e-3)


def muon(weights, **options):
    optimizer = torch.optim.Muon([torch.nn.Parameter(each.clone()) for each in weights], 0.02)
    take_over(optimizer, DeMoOptions(**options))
    return optimizer


@needs_muon
def test_every_matrix_of_torchs_muon_counts():
    engine = engine_of(muon([noise(24, 8, seed=0), noise(5, 24, seed=1)], update="local_muon"))
    assert (engine.rule.update, engine._plan.orthogonalized) == ("local_muon", {0, 1})


@needs_muon
@pytest.mark.parametrize("update", ["muon", "local_muon"])
def test_a_checkpoint_of_an_earlier_default_for_muon_goes_on_under_it(update):
    earlier = muon([noise(24, 8, seed=0)], update=update)
    take_steps(earlier, 3)
    resumed = muon(snapshot(earlier.param_groups[0]["params"]))
    with pytest.warns(UserWarning, match="goes on with that rule"):
        resumed.load_state_dict(through_a_file(earlier.state_dict()))
    for each in (earlier, resumed):
        take_steps(each, 2, first=3)
    assert identical(*(each.param_groups[0]["params"] for each in (earlier, resumed)))
