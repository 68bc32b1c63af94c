"""Models that we did not write. Run with `pytest -m models`, after installing the `models` extra."""

import pytest
import torch

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]

STEPS = """
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(2):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
"""
MODELS = {
    "distilgpt2": (
        """
        from transformers import AutoModelForCausalLM
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        ids = torch.randint(50000, (2, 16))
        batch = {"input_ids": ids, "labels": ids}
        """,
        STEPS,
        """
        out = model(**batch, output_hidden_states=True)
        out.hidden_states[2][:, 0] = 0  # planted
        out.loss.backward()
        """,
    ),
    "resnet": (
        """
        from transformers import ResNetForImageClassification
        model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").train()
        batch = {"pixel_values": torch.randn(2, 3, 64, 64), "labels": torch.tensor([1, 2])}
        """,
        STEPS,
        """
        out = model(**batch)
        batch["pixel_values"].clamp_(-1, 1)  # planted
        out.loss.backward()
        """,
    ),
    "lightning": (
        """
        import lightning
        class Model(lightning.LightningModule):
            plant = False
            def __init__(self):
                super().__init__()
                self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1), nn.Tanh())
            def training_step(self, batch, index):
                y = self.net(batch[0])
                if self.plant:
                    y *= 2  # planted
                self.log("loss", loss := y.square().mean())
                return loss
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        model = Model()
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(32, 4)), 8, shuffle=True)
        """,
        "lightning.Trainer(max_epochs=2, accelerator='cpu').fit(model, loader)",
        "model.plant = True\nlightning.Trainer(max_epochs=2, accelerator='cpu').fit(model, loader)",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_healthy_training_is_quiet_and_bit_identical(notebook, name):
    setup, training, _ = MODELS[name]
    states = []
    for run in (notebook.run, notebook.check):
        notebook.run("torch.manual_seed(0)")
        notebook.run(setup).raise_error()
        outcome = run(training)
        states.append({**notebook.ns["model"].state_dict(), "random": torch.get_rng_state()})
    assert (outcome.status, outcome.notes) == ("clean", ())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_planted_fault_is_traced_to_the_users_line(notebook, name):
    setup, _, planted = MODELS[name]
    notebook.run(setup).raise_error()
    report = notebook.check(planted)
    assert {finding.written_at[0].text.endswith("# planted") for finding in report.findings} == {True}
    assert report.fixes[0].safety == "same-results"
