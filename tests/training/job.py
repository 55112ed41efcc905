"""A small job with dropout. As a script, it runs the function named by its first argument in the folder named next."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import opruntime as rt


def make_state():
    params = {"hidden": rt.random.normal((6, 8), std=0.4), "out": rt.random.normal(8, std=0.4)}
    return {"params": params, "optimizer": rt.optim.AdamW(params, rt.optim.cosine_schedule(0.05, 40))}


def loss(params, x, y, keep):
    hidden = np.tanh(x @ params["hidden"])
    hidden = hidden * rt.random.bernoulli(hidden.shape, p=keep) / keep
    return np.mean((hidden @ params["out"] - y) ** 2)


def step(state, x, y, keep=0.75):
    value, grads = rt.distributed.mean(rt.value_and_grad(loss)(state["params"], x, y, keep))
    state["optimizer"].update(state["params"], grads)
    return value


def make_batches(count, rows=8):
    inputs = np.random.default_rng(0).standard_normal((count, rows, 6), np.float32)
    return [(x, x[:, 0] - x[:, 1]) for x in inputs]


def train(folder, stop=None):
    """Resume if there is a checkpoint. With `stop`, save there, go a little further and be killed."""
    rt.random.seed(0)
    trainer, checkpoint = rt.Trainer(step, make_state), folder / "checkpoint"
    if checkpoint.exists():
        trainer.restore(checkpoint)
    batches = iter(make_batches(30)[trainer.step_count :])
    if stop is not None:
        trainer.run(batches, int(stop))
        trainer.save(checkpoint)
        trainer.run(batches, 3)
        os.kill(os.getpid(), signal.SIGKILL)
    rt.save(folder / "result", [trainer.run(batches), trainer.state, trainer.step_count])


def as_rank(folder):
    rank, found = rt.distributed.rank(), {}
    halves = [(x[rank::2], y[rank::2]) for x, y in make_batches(12)]
    rt.random.seed(rank)  # the ranks start from rank 0's state all the same
    trainer = rt.Trainer(step, make_state)
    found["losses"] = trainer.run([(*batch, 1.0) for batch in halves[:4]])
    found["params"] = {name: array.copy() for name, array in trainer.state["params"].items()}
    found["graph"] = trainer.graphs["broadcast"].to_dot()

    trainer.save(folder / f"checkpoint{rank}")
    found["first"] = trainer.run(halves[4:])
    trainer.restore(folder / f"checkpoint{rank}")
    found["again"], found["step_count"] = trainer.run(halves[4:]), trainer.step_count
    try:
        trainer.restore(folder / "missing")
    except FileNotFoundError as error:
        found["error"] = str(error)
    summing, resumed = (
        rt.Trainer(lambda state, x: state.update(total=rt.distributed.mean(x.sum())), {"total": 0}) for _ in range(2)
    )
    summing.run([np.ones(2, np.float32)])
    summing.save(folder / f"checkpoint{rank}")
    resumed.restore(folder / f"checkpoint{rank}")
    found["total"] = resumed.state["total"]
    found["draws"] = rt.Trainer(lambda state: rt.random.uniform(), {}).run([()] * 3)
    found["shared draw"] = rt.random.uniform()
    found |= with_own_generators(folder, rank) | without_exchanges(folder, rank)
    rt.save(folder / f"result{rank}", found)


def with_own_generators(folder, rank):
    """Only rank 0 hears the signal, and saves in the middle of the second epoch."""

    def new_job(signalled):
        noise, order = np.random.default_rng(rank), np.random.default_rng(rank + 2)

        def batches(epoch):
            for number, x in enumerate(order.random((3, 1))):
                if (rank, epoch, number) == signalled:
                    signal.raise_signal(signal.SIGUSR1)
                yield x

        def step(w, x):
            w += rt.distributed.mean(x)
            return (w + x + noise.random(1)).sum()

        return rt.Trainer(step, np.zeros(1)), batches

    trainer, batches = new_job((0, 1, 0))
    signal.signal(signal.SIGUSR1, lambda *_: trainer.save(folder / "checkpoint0"))
    unbroken = trainer.run(batches, 8)
    trainer, batches = new_job(None)
    trainer.restore(folder / "checkpoint0")
    return {"unbroken": unbroken, "resumed": trainer.run(batches, 4)}


def without_exchanges(folder, rank):
    def step(w):
        w += 1

    trainer, refusal = rt.Trainer(step, np.zeros(1)), None
    try:
        trainer.run([()])
    except RuntimeError as error:
        refusal = str(error).partition(",")[0]
    rt.Trainer(step, np.zeros(1), distributed=True).run([()])
    own = rt.Trainer(step, np.zeros(1), distributed=False)
    own.run([()] * (rank + 1))
    own.save(folder / f"own{rank}")
    return {"refusal": refusal, "steps before refusal": trainer.state[0]}


if __name__ == "__main__":
    {"train": train, "as_rank": as_rank}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
