"""Gauss-Newton Laplace against laplace-torch, on one small network with the same weights.

torch is no dependency of bayesuq. Install laplace-torch in an environment of its own, and name
that environment's interpreter:

    python -m benchmarks.laplace_torch path/to/other/bin/python
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

INPUTS, HIDDEN, ROWS, NOISE, NUM_DRAWS = 3, 10, 100, 0.2, 40_000
TASKS = {"regression": 1, "classification": 3}
STRUCTURES = {"full": "full", "diagonal": "diag", "kronecker": "kron"}
SITES = ("w1", "b1", "w2", "b2")


def run_theirs(path: str) -> None:
    """Train each network with torch, and save its data, its weights and laplace-torch's answers."""
    import torch
    from laplace import Laplace

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    saved = {}
    for task, outputs in TASKS.items():
        x, test = torch.randn(ROWS, INPUTS), 1.5 * torch.randn(50, INPUTS)
        signal = torch.sin(2 * x) + NOISE * torch.randn(ROWS, INPUTS)
        y, noise = (signal[:, :1], NOISE) if task == "regression" else (signal.argmax(1), 1.0)
        layers = torch.nn.Linear(INPUTS, HIDDEN), torch.nn.Tanh(), torch.nn.Linear(HIDDEN, outputs)
        network = torch.nn.Sequential(*layers)
        optimiser = torch.optim.Adam(network.parameters(), 0.01, weight_decay=1.0)
        for _ in range(1000):
            optimiser.zero_grad()
            if task == "regression":
                loss = ((network(x) - y) ** 2).sum() / (2 * NOISE**2)
            else:
                loss = torch.nn.functional.cross_entropy(network(x), y, reduction="sum")
            loss.backward()
            optimiser.step()
        found = {"x": x, "y": y.squeeze(), "test": test}
        found |= dict(zip(SITES, network.parameters(), strict=True))
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), ROWS)
        for name, structure in STRUCTURES.items():
            laplace = Laplace(network, task, "all", structure, sigma_noise=noise)
            laplace.fit(loader)
            found[f"{name} evidence"] = laplace.log_marginal_likelihood()
            found[f"{name} weights"] = laplace.sample(NUM_DRAWS).std(0)
            if task == "regression":
                found[f"{name} predictions"] = laplace(test)[1].squeeze().sqrt()
        saved |= {f"{task} {name}": value.detach().numpy() for name, value in found.items()}
    np.savez(path, **saved)


def compare(theirs) -> None:
    """Print the differences from bayesuq at the same weights."""
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    import bayesuq as bq

    def model(x, outputs, y=None):
        shapes = (HIDDEN, INPUTS), (HIDDEN,), (outputs, HIDDEN), (outputs,)
        w1, b1, w2, b2 = (
            numpyro.sample(name, dist.Normal().expand(shape).to_event())
            for name, shape in zip(SITES, shapes, strict=True)
        )
        f = jnp.tanh(x @ w1.T + b1) @ w2.T + b2
        likelihood = dist.Normal(f[:, 0], NOISE) if outputs == 1 else dist.Categorical(logits=f)
        numpyro.sample("obs", likelihood, obs=y)

    def span(ratios):
        return f"{ratios.min():.3f} to {ratios.max():.3f}"

    print("| Task | Structure | Log evidence | Theirs | Weight sd ratio | Predictive sd ratio |")
    print("|---|---|---|---|---|---|")
    for task, outputs in TASKS.items():
        data = {"x": theirs[f"{task} x"], "y": theirs[f"{task} y"], "outputs": outputs}
        at = {name: theirs[f"{task} {name}"] for name in SITES}
        for name in STRUCTURES:
            posterior = bq.fit(model, data, bq.Laplace(at=at, structure=name, num_draws=NUM_DRAWS))
            sds = np.concatenate([posterior.draws[site].std(axis=0).ravel() for site in SITES])
            predictions = ""
            if task == "regression":
                variance = posterior.predict({"x": theirs[f"{task} test"]}).epistemic_variance
                predictions = span(np.sqrt(variance) / theirs[f"{task} {name} predictions"])
            print(
                f"| {task} | {name} | {posterior.info['log_evidence']:.6f} "
                f"| {theirs[f'{task} {name} evidence']:.6f} "
                f"| {span(sds / theirs[f'{task} {name} weights'])} | {predictions} |"
            )


if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[1] == "--theirs":
        run_theirs(sys.argv[2])
    elif len(sys.argv) == 2:
        with tempfile.TemporaryDirectory() as folder:
            file = str(Path(folder) / "theirs.npz")
            subprocess.run([sys.argv[1], "-P", __file__, "--theirs", file], check=True)
            compare(dict(np.load(file)))
    else:
        raise SystemExit(__doc__)
