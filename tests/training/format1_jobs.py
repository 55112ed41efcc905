"""The jobs whose checkpoints lie in format1/. They may never change.

The release that wrote format 1 made those files with `python format1_jobs.py`: NAME after 5 steps, and NAME.later
after 5 more.
"""

from pathlib import Path

import ml_dtypes
import numpy as np

import opruntime as rt

FOLDER = Path(__file__).with_name("format1")
JOBS = {
    "adam": (np.float32, lambda params: rt.optim.Adam(params, 0.05)),
    "adamw": (np.float64, lambda params: rt.optim.AdamW(params, rt.optim.cosine_schedule(0.05, 20))),
    "sgd": (np.float32, lambda params: rt.optim.SGD(params, 0.05)),
    "sgd_bfloat16": (ml_dtypes.bfloat16, lambda params: rt.optim.SGD(params, 0.05, 0.9)),
    "adam_float16": (np.float16, lambda params: rt.optim.Adam(params, 0.05)),
}
BATCHES = list(np.sin(np.arange(10 * 8 * 3, dtype=np.float32) ** 2).reshape(10, 8, 3))


def loss(params, x):
    kept = x * rt.random.bernoulli(x.shape, p=0.8)
    return np.mean((kept @ params["w"].astype(np.float32) + params["b"] - x[:, 0]) ** 2)


def step(state, x):
    value, grads = state["scaler"].value_and_grad(loss)(state["params"], x)
    state["scaler"].update(state["optimizer"], state["params"], grads)
    return value


def new_trainer(name, device=None):
    dtype, optimizer_for = JOBS[name]
    params = {"w": rt.random.normal(3).astype(dtype), "b": np.zeros((), np.float32)}
    scaler = rt.optim.LossScaler(params, init_scale=8, growth_interval=3)
    return rt.Trainer(step, {"params": params, "optimizer": optimizer_for(params), "scaler": scaler}, device=device)


if __name__ == "__main__":
    for name in JOBS:
        rt.random.seed(0)
        trainer = new_trainer(name)
        trainer.run(BATCHES[:5])
        trainer.save(FOLDER / name)
        rt.save(FOLDER / f"{name}.later", {"losses": trainer.run(BATCHES[5:]), "params": trainer.state["params"]})
