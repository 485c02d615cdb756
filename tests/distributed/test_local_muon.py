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
from lightning_demo.methods.demo.hidden import guess_hidden, hidden_among
from lightning_demo.optim import DeMo
from lightning_demo.options import DeMoOptions
from lightning_demo.sync import layers
from lightning_demo.sync.engine import engine_of
from lightning_demo.sync.params import ParamSet

LOSSLESS = {"topk": 4096, "value_bits": 32}


@pytest.mark.parametrize(("workers", "value_bits"), [(1, 1), (3, 32)])
def test_it_matches_the_equations(ranks, workers, value_bits):
    settings = {**SETTINGS, "update": "local_muon", "transform": "identity", "value_bits": value_bits}
    settings |= {"gain": 1.5, "eps": 0.3}
    histories = ranks(workers).run(train, settings)
    assert identical(*(history[-1] for history in histories))
    assert_matches_reference(histories[0][-1], settings, workers)


def hidden_names(model, find=hidden_among):
    layers.note_model(model)
    hidden = find(ParamSet([{"params": list(model.parameters())}]).all)
    return [name for index, (name, _) in enumerate(model.named_parameters()) if index in hidden]


@pytest.mark.parametrize(
    ("config", "shapes_tell"),
    [
        ({"model_type": "gpt2", "n_layer": 4}, True),
        ({"model_type": "gpt2", "n_layer": 4, "n_embd": 1024, "n_head": 16}, False),  # the positions are 1024 x 1024
        ({"model_type": "llama", "num_hidden_layers": 4, "num_key_value_heads": 8, "tie_word_embeddings": False}, True),
    ],
)
def test_it_finds_the_hidden_matrices_of_language_models(config, shapes_tell):
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    in_blocks = [name for name, param in model.named_parameters() if param.ndim == 2 and name.count(".") > 2]
    assert hidden_names(model) == in_blocks
    assert (hidden_names(model, guess_hidden) == in_blocks) == shapes_tell


def test_a_first_layer_a_learnt_table_and_a_head_are_not_hidden():
    model = torch.nn.ModuleDict(
        {
            "patches": torch.nn.Conv2d(3, 8, 2),
            "attention": torch.nn.MultiheadAttention(8, 2),
            "head": torch.nn.Linear(8, 8),
        }
    )
    model.positions = torch.nn.Parameter(torch.zeros(1, 8, 8))
    assert hidden_names(model) == ["attention.in_proj_weight", "attention.out_proj.weight"]


def test_a_resumed_run_keeps_its_choice_of_hidden_matrices():
    models = [torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(3))) for _ in range(2)]
    layers.note_model(models[1])
    earlier, resumed = (DeMo(model.parameters(), update="local_muon") for model in models)
    assert [engine_of(each)._space.plan.orthogonalized for each in (earlier, resumed)] == [{0, 1, 2}, {1}]
    take_steps(earlier, 3)
    models[1].load_state_dict(models[0].state_dict())
    resumed.load_state_dict(through_a_file(earlier.state_dict()))
    for each in (earlier, resumed):
        take_steps(each, 2, first=3)
    assert identical(*(list(model.parameters()) for model in models))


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
    assert (engine.rule.update, engine._space.plan.orthogonalized) == ("local_muon", {0, 1})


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
